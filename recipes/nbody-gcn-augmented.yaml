# The paper's GCN, trained on randomly rotated and reflected systems.
task: nbody
network: gcn
augment: true

num_train_epochs: 400
per_device_train_batch_size: 100
per_device_eval_batch_size: 500
learning_rate: 0.005
weight_decay: 0.02
lr_scheduler_type: cosine
warmup_steps: 0.05
bf16: false

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.05
save_steps: 0.05
save_total_limit: 1
load_best_model_at_end: true
metric_for_best_model: mse
greater_is_better: false
