include: _template.yaml
task: scl_bbh_formal_fallacies
dataset_kwargs: {subject: formal_fallacies}
