include: _template.yaml
task: scl_bbh_ruin_names
dataset_kwargs: {subject: ruin_names}
