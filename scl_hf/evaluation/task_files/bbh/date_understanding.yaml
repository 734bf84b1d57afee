include: _template.yaml
task: scl_bbh_date_understanding
dataset_kwargs: {subject: date_understanding}
