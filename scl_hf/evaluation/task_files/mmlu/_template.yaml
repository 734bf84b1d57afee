include: ../_protocol.yaml
tag: scl_mmlu_subjects
custom_dataset: !function scl_hf.lm.evaluation.protocol.mmlu
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 2}
