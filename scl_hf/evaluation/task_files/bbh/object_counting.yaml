include: _template.yaml
task: scl_bbh_object_counting
dataset_kwargs: {subject: object_counting}
