include: _template.yaml
task: scl_mmlu_miscellaneous
dataset_kwargs: {subject: miscellaneous}
