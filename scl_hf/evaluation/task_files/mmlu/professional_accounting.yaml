include: _template.yaml
task: scl_mmlu_professional_accounting
dataset_kwargs: {subject: professional_accounting}
