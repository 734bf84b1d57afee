include: _template.yaml
task: scl_mmlu_public_relations
dataset_kwargs: {subject: public_relations}
