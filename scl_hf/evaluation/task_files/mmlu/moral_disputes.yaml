include: _template.yaml
task: scl_mmlu_moral_disputes
dataset_kwargs: {subject: moral_disputes}
