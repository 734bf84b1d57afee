include: _template.yaml
task: scl_mmlu_college_medicine
dataset_kwargs: {subject: college_medicine}
