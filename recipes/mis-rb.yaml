# Our best for RB graphs. Needs the graph extra for its labels.
task: mis
dataset_name: rb
train_graphs: 4000
network: light
num_layers: 8
layer_repeats: 4
size_weight: 3
temperature: 0.4
noise_schedule: cosine
hint_dropout: 0.05
label_passes: 2
guess_hints: true
hint_span: [600, 400]

max_steps: 8000
per_device_train_batch_size: 4
per_device_eval_batch_size: 20
learning_rate: 0.003
adam_beta2: 0.99
warmup_steps: 0.03
bf16: false

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.1
save_steps: 0.1
save_total_limit: 1
