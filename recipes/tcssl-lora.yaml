# Your images, on a pretrained backbone that LoRA tunes, for a GPU. Needs the vision extra, and --dataset_name.
# To tune all of it, pass --use_peft false --learning_rate 0.000005.
task: tcssl
model_name_or_path: facebook/dinov2-small
image_size: 154
interpolation: bicubic
linear_probe: true
use_peft: true

num_train_epochs: 16
round_size: 3072
warm_rounds: 0
first_share: 0.5
last_share: 0.9
augmentation_strength: 0.25
teacher_rate: 0.1
per_device_train_batch_size: 32
per_device_eval_batch_size: 32
learning_rate: 0.00005
head_learning_rate: 0.0007
lr_scheduler_type: cosine

logging_strategy: epoch
save_strategy: epoch
save_total_limit: 1
