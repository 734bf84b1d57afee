# Your images and masks, on a CPU. Needs the vision extra, and --dataset_name with the data.
task: segmentation
encoder: resnet18.a1_in1k
decoder: fpn
class_balance: 0.6
train_sides: [288, 320, 360, 400, 450, 500]
test_sides: [384]
crop_size: 256
color_jitter: 0.25

max_steps: 1600
per_device_train_batch_size: 6
per_device_eval_batch_size: 2
learning_rate: 0.0005
head_learning_rate: 0.003
weight_decay: 0.05
warmup_steps: 0.05
lr_scheduler_type: cosine

logging_steps: 0.02
eval_strategy: steps
eval_steps: 0.5
save_steps: 0.25
save_total_limit: 1
