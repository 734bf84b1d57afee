include: _template.yaml
task: scl_mmlu_high_school_government_and_politics
dataset_kwargs: {subject: high_school_government_and_politics}
