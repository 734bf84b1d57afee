include: _template.yaml
task: scl_mmlu_nutrition
dataset_kwargs: {subject: nutrition}
