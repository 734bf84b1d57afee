include: _template.yaml
task: scl_bbh_causal_judgement
dataset_kwargs: {subject: causal_judgement}
