include: _template.yaml
task: scl_mmlu_virology
dataset_kwargs: {subject: virology}
