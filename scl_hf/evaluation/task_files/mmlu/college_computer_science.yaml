include: _template.yaml
task: scl_mmlu_college_computer_science
dataset_kwargs: {subject: college_computer_science}
