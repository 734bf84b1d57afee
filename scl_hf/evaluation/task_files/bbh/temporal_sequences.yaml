include: _template.yaml
task: scl_bbh_temporal_sequences
dataset_kwargs: {subject: temporal_sequences}
