# The paper's network and objective on ER graphs, for a GPU of 40 GB or more. Needs the graph extra.
# Labelling takes about six hours on one core, once: do it first, with --dry_run.
task: mis
dataset_name: er
train_graphs: 10000
validation_graphs: 32
test_graphs: 128
label_seconds: 2
reference_seconds: 20
network: gated
num_layers: 12
hidden_size: 128
hint_dropout: 0
label_passes: 2

num_train_epochs: 20
per_device_train_batch_size: 2
learning_rate: 0.0005
lr_scheduler_type: cosine
warmup_steps: 0.01

logging_steps: 100
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 1
