include: _template.yaml
task: scl_mmlu_elementary_mathematics
dataset_kwargs: {subject: elementary_mathematics}
