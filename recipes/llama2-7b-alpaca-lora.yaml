# Llama-2-7B on Alpaca with LoRA at the paper's rank, alpha and dropout. For 8 GPUs under DDP.
model_name_or_path: meta-llama/Llama-2-7b-hf
dataset_name: yahma/alpaca-cleaned
max_length: 512

use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: all-linear

# Stanford Alpaca's optimiser settings (128 examples a step on 8 GPUs), with ten times its learning rate for LoRA.
num_train_epochs: 3
per_device_train_batch_size: 16
learning_rate: 2.0e-4
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0.0

activation_checkpointing: true
eval_strategy: epoch
save_steps: 200
save_total_limit: 2

train_drafter: true
