# The paper's network and objective for Tables 2 and 3. `--network gat` and `--network ggnn` give its other two.
task: nbody
network: gcn
hint_dropout: 0
label_passes: 2
start_from_noise: true

# The paper does not give these.
num_train_epochs: 200
per_device_train_batch_size: 100
per_device_eval_batch_size: 500
learning_rate: 0.005
weight_decay: 0.2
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
