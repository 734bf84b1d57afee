# The paper's network and objective on RB graphs, narrow and short enough for a CPU. Needs the graph extra.
task: mis
dataset_name: rb
network: gated
num_layers: 12
hidden_size: 16
hint_dropout: 0
label_passes: 2

max_steps: 2000
per_device_train_batch_size: 2
learning_rate: 0.005
warmup_steps: 0.03
bf16: false

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.25
save_steps: 0.25
save_total_limit: 1
