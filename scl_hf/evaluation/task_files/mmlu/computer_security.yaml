include: _template.yaml
task: scl_mmlu_computer_security
dataset_kwargs: {subject: computer_security}
