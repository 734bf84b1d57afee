# The light network on ER graphs. Needs the graph extra for its labels.
task: mis
dataset_name: er
train_graphs: 300
validation_graphs: 8
test_graphs: 32
label_seconds: 0.2
reference_seconds: 1.5
network: light
num_layers: 8
layer_repeats: 4
size_weight: 3
temperature: 0.4
noise_schedule: cosine
hint_dropout: 0.05
label_passes: 2

max_steps: 3000
per_device_train_batch_size: 1
learning_rate: 0.002
adam_beta2: 0.99
warmup_steps: 0.03
bf16: false

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.2
save_steps: 0.2
save_total_limit: 1
