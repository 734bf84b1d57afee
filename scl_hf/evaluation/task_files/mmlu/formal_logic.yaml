include: _template.yaml
task: scl_mmlu_formal_logic
dataset_kwargs: {subject: formal_logic}
