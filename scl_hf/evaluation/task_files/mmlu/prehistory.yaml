include: _template.yaml
task: scl_mmlu_prehistory
dataset_kwargs: {subject: prehistory}
