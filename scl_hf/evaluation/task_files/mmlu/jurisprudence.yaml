include: _template.yaml
task: scl_mmlu_jurisprudence
dataset_kwargs: {subject: jurisprudence}
