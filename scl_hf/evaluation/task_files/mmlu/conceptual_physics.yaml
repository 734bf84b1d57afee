include: _template.yaml
task: scl_mmlu_conceptual_physics
dataset_kwargs: {subject: conceptual_physics}
