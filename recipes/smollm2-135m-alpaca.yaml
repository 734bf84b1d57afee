# SmolLM2-135M on Alpaca-style examples, small enough for a laptop. Pass --dataset_name for your own file.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: yahma/alpaca-cleaned
max_train_samples: 400
eval_size: 40
max_length: 512

num_train_epochs: 1
per_device_train_batch_size: 4
learning_rate: 1.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.05

eval_on_start: true
save_steps: 50
save_total_limit: 1

train_drafter: true
