include: _template.yaml
task: scl_mmlu_abstract_algebra
dataset_kwargs: {subject: abstract_algebra}
