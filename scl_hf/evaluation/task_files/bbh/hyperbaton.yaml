include: _template.yaml
task: scl_bbh_hyperbaton
dataset_kwargs: {subject: hyperbaton}
