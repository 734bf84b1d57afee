include: _template.yaml
task: scl_mmlu_marketing
dataset_kwargs: {subject: marketing}
