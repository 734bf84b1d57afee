include: _template.yaml
task: scl_mmlu_electrical_engineering
dataset_kwargs: {subject: electrical_engineering}
