include: _template.yaml
task: scl_bbh_movie_recommendation
dataset_kwargs: {subject: movie_recommendation}
