# A small chat model on multi-turn chats, in its own chat template. For one GPU.
model_name_or_path: Qwen/Qwen3-0.6B
dataset_name: HuggingFaceTB/smoltalk
dataset_config: everyday-conversations
max_length: 2048

num_train_epochs: 1
per_device_train_batch_size: 8
gradient_accumulation_steps: 2
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03

activation_checkpointing: true
eval_strategy: epoch
save_steps: 50
save_total_limit: 2

train_drafter: true
