include: _template.yaml
task: scl_bbh_disambiguation_qa
dataset_kwargs: {subject: disambiguation_qa}
