# Llama-2-7B on Alpaca, all parameters, with the paper's SCL settings. For 8 GPUs under ZeRO-3 or FSDP2.
model_name_or_path: meta-llama/Llama-2-7b-hf
dataset_name: yahma/alpaca-cleaned
max_length: 512

hint_dropout: 0.0
label_passes: 2
start_from_noise: true
denoising_steps: 5

# The paper gives no optimiser settings. These are Stanford Alpaca's: 128 examples a step on 8 GPUs.
num_train_epochs: 3
per_device_train_batch_size: 16
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.03
weight_decay: 0.0

activation_checkpointing: true
eval_strategy: epoch
save_steps: 200
save_total_limit: 2
