include: _template.yaml
task: scl_bbh_navigate
dataset_kwargs: {subject: navigate}
