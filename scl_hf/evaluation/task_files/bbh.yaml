# Averaged over the 27 task files.
group: scl_bbh
task: [scl_bbh_subjects]
aggregate_metric_list:
  - {metric: acc, weight_by_size: false}
metadata: {version: 1}
