# CIFAR-10 with 1,000 labels and a small network, for a CPU. Needs the vision extra.
task: tcssl
model_name_or_path: small-convnet
dataset_name: uoft-cs/cifar10
labelled_samples: 1000
eval_size: 1000

num_train_epochs: 28
round_size: 32000
warm_rounds: 2
mixup_alpha: 0.75
per_device_train_batch_size: 128
per_device_eval_batch_size: 250
learning_rate: 0.004
weight_decay: 0.25
warmup_steps: 0.02
lr_scheduler_type: cosine

logging_strategy: epoch
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 1
