include: _template.yaml
task: scl_mmlu_human_sexuality
dataset_kwargs: {subject: human_sexuality}
