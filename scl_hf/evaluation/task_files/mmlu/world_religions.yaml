include: _template.yaml
task: scl_mmlu_world_religions
dataset_kwargs: {subject: world_religions}
