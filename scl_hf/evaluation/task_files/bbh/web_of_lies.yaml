include: _template.yaml
task: scl_bbh_web_of_lies
dataset_kwargs: {subject: web_of_lies}
