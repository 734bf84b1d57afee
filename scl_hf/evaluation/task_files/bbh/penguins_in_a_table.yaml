include: _template.yaml
task: scl_bbh_penguins_in_a_table
dataset_kwargs: {subject: penguins_in_a_table}
