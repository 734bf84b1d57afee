include: _template.yaml
task: scl_bbh_multistep_arithmetic_two
dataset_kwargs: {subject: multistep_arithmetic_two}
