include: _template.yaml
task: scl_mmlu_sociology
dataset_kwargs: {subject: sociology}
