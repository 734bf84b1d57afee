include: _template.yaml
task: scl_mmlu_moral_scenarios
dataset_kwargs: {subject: moral_scenarios}
