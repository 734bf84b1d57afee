# CIFAR-100 as in the slides, for a GPU. They use --labelled_samples 2500, 5000 and 10000. Needs the vision extra.
task: tcssl
model_name_or_path: wrn-28-135
dataset_name: uoft-cs/cifar100
labelled_samples: 10000
eval_size: 5000

num_train_epochs: 680
warm_rounds: 10
per_device_train_batch_size: 128
per_device_eval_batch_size: 500
dataloader_num_workers: 8
dataloader_persistent_workers: true
learning_rate: 0.002
weight_decay: 0.05
warmup_steps: 0.005
lr_scheduler_type: cosine
teacher_rate: 0.001
augmentation_strength: 1

logging_strategy: epoch
eval_strategy: epoch
save_strategy: epoch
save_total_limit: 2
