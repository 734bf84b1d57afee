include: _template.yaml
task: scl_bbh_boolean_expressions
dataset_kwargs: {subject: boolean_expressions}
