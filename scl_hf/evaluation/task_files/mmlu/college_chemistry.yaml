include: _template.yaml
task: scl_mmlu_college_chemistry
dataset_kwargs: {subject: college_chemistry}
