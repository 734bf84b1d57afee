include: _template.yaml
task: scl_mmlu_college_physics
dataset_kwargs: {subject: college_physics}
