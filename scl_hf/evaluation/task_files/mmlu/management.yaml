include: _template.yaml
task: scl_mmlu_management
dataset_kwargs: {subject: management}
