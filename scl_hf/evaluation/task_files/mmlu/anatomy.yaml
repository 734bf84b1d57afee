include: _template.yaml
task: scl_mmlu_anatomy
dataset_kwargs: {subject: anatomy}
