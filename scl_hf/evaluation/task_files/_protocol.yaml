# What the three benchmarks share. The shots are part of each document's preamble, so lm-eval adds none.
output_type: generate_until
test_split: test
num_fewshot: 0
description: preamble
doc_to_text: text
doc_to_target: gold
process_results: !function scl_hf.lm.evaluation.protocol.score
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
