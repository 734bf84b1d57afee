include: _template.yaml
task: scl_mmlu_clinical_knowledge
dataset_kwargs: {subject: clinical_knowledge}
