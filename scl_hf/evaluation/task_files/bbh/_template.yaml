include: ../_protocol.yaml
tag: scl_bbh_subjects
custom_dataset: !function scl_hf.lm.evaluation.protocol.bbh
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 32}
