include: _template.yaml
task: scl_mmlu_econometrics
dataset_kwargs: {subject: econometrics}
