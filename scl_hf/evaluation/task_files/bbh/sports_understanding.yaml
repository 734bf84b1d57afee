include: _template.yaml
task: scl_bbh_sports_understanding
dataset_kwargs: {subject: sports_understanding}
