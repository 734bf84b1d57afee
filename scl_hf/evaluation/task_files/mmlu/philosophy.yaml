include: _template.yaml
task: scl_mmlu_philosophy
dataset_kwargs: {subject: philosophy}
