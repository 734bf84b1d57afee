# Our best for the charged-particle benchmark.
task: nbody
network: equivariant
huber_delta: 0.25

num_train_epochs: 300
per_device_train_batch_size: 100
per_device_eval_batch_size: 500
learning_rate: 0.01
lr_scheduler_type: cosine
warmup_steps: 0.05
max_grad_norm: 0.02
bf16: false

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.05
save_steps: 0.05
save_total_limit: 1
load_best_model_at_end: true
metric_for_best_model: mse
greater_is_better: false
