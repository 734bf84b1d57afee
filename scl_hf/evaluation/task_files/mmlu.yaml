# Averaged over questions.
group: scl_mmlu
task: [scl_mmlu_subjects]
aggregate_metric_list:
  - {metric: acc, weight_by_size: true}
metadata: {version: 1}
