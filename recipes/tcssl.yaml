# Your images, a few of them labelled, on a frozen pretrained backbone. Needs the vision extra, and --dataset_name.
task: tcssl
model_name_or_path: facebook/dinov2-small
image_size: 154  # null gives the model's own 224, for twice the time
interpolation: bicubic
linear_probe: true
freeze_backbone: true

num_train_epochs: 16
round_size: 3072
warm_rounds: 0
selection: confidence  # on frozen features, it did better than time_consistency
first_share: 0.5
last_share: 0.9
mixup_alpha: 1
teacher_rate: 0.1
per_device_train_batch_size: 256
per_device_eval_batch_size: 256
head_learning_rate: 0.002
max_grad_norm: 0
lr_scheduler_type: cosine

logging_strategy: epoch
save_strategy: "no"
