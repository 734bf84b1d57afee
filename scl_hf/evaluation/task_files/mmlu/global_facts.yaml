include: _template.yaml
task: scl_mmlu_global_facts
dataset_kwargs: {subject: global_facts}
