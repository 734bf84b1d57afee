include: _template.yaml
task: scl_mmlu_security_studies
dataset_kwargs: {subject: security_studies}
