include: _template.yaml
task: scl_mmlu_college_biology
dataset_kwargs: {subject: college_biology}
