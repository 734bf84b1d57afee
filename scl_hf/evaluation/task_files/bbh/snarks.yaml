include: _template.yaml
task: scl_bbh_snarks
dataset_kwargs: {subject: snarks}
