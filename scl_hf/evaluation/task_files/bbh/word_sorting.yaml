include: _template.yaml
task: scl_bbh_word_sorting
dataset_kwargs: {subject: word_sorting}
