include: _template.yaml
task: scl_mmlu_astronomy
dataset_kwargs: {subject: astronomy}
