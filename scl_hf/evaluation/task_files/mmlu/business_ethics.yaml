include: _template.yaml
task: scl_mmlu_business_ethics
dataset_kwargs: {subject: business_ethics}
