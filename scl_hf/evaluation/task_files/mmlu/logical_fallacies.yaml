include: _template.yaml
task: scl_mmlu_logical_fallacies
dataset_kwargs: {subject: logical_fallacies}
