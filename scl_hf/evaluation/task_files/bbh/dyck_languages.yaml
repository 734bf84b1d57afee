include: _template.yaml
task: scl_bbh_dyck_languages
dataset_kwargs: {subject: dyck_languages}
