include: _template.yaml
task: scl_mmlu_machine_learning
dataset_kwargs: {subject: machine_learning}
