include: _template.yaml
task: scl_mmlu_human_aging
dataset_kwargs: {subject: human_aging}
