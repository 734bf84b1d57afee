include: _template.yaml
task: scl_bbh_geometric_shapes
dataset_kwargs: {subject: geometric_shapes}
