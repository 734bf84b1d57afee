include: _template.yaml
task: scl_mmlu_professional_medicine
dataset_kwargs: {subject: professional_medicine}
