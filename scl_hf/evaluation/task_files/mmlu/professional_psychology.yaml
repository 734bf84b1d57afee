include: _template.yaml
task: scl_mmlu_professional_psychology
dataset_kwargs: {subject: professional_psychology}
