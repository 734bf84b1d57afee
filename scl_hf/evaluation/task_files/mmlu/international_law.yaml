include: _template.yaml
task: scl_mmlu_international_law
dataset_kwargs: {subject: international_law}
