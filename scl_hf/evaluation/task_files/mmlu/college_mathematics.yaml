include: _template.yaml
task: scl_mmlu_college_mathematics
dataset_kwargs: {subject: college_mathematics}
