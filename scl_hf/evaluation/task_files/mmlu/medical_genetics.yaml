include: _template.yaml
task: scl_mmlu_medical_genetics
dataset_kwargs: {subject: medical_genetics}
