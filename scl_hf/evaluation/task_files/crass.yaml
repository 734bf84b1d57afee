include: _protocol.yaml
task: scl_crass
custom_dataset: !function scl_hf.lm.evaluation.protocol.crass
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 8}
