include: _template.yaml
task: scl_mmlu_professional_law
dataset_kwargs: {subject: professional_law}
