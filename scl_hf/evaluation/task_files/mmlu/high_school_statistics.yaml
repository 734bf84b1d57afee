include: _template.yaml
task: scl_mmlu_high_school_statistics
dataset_kwargs: {subject: high_school_statistics}
