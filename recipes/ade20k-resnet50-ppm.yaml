# The paper's dilated ResNet-50 with PPM on ADE20K, for 2 GPUs. Needs the vision extra, and
# --dataset_name with the folder ADEChallengeData2016.
task: segmentation
unlabelled_index: 0
encoder: resnet50.a1_in1k
output_stride: 8
decoder: ppm
hidden_size: 512
deep_supervision: 0.4
train_sides: [300, 375, 450, 525, 600]
test_sides: [300, 375, 450, 525, 600]
hint_dropout: 0
label_passes: 2

# The paper does not give these.
max_steps: 100000
per_device_train_batch_size: 8
dataloader_num_workers: 8
learning_rate: 0.0002
head_learning_rate: 0.001
weight_decay: 0.05
warmup_steps: 0.01

logging_steps: 100
eval_strategy: steps
eval_steps: 0.1
save_steps: 0.05
save_total_limit: 2
