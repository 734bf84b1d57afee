include: _template.yaml
task: scl_mmlu_us_foreign_policy
dataset_kwargs: {subject: us_foreign_policy}
