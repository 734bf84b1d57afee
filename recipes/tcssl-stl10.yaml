# STL-10 as in the slides, for a GPU. Needs the vision extra, and --dataset_name with the splits train, test and
# unlabeled, as folders or on the Hub.
task: tcssl
model_name_or_path: wrn-37-2
eval_size: 250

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
