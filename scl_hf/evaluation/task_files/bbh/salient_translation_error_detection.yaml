include: _template.yaml
task: scl_bbh_salient_translation_error_detection
dataset_kwargs: {subject: salient_translation_error_detection}
