include: _template.yaml
task: scl_bbh_logical_deduction_five_objects
dataset_kwargs: {subject: logical_deduction_five_objects}
