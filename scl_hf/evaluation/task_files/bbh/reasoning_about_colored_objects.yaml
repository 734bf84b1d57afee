include: _template.yaml
task: scl_bbh_reasoning_about_colored_objects
dataset_kwargs: {subject: reasoning_about_colored_objects}
