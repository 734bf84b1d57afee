# Teach a small base model to answer briefly and stop. A few minutes on a laptop.
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: "{recipe_dir}/data/quickstart.jsonl"
eval_size: 0.1

num_train_epochs: 1
per_device_train_batch_size: 8
learning_rate: 2.0e-4
warmup_steps: 3

logging_steps: 3
eval_on_start: true
save_strategy: "no"
sample_prompts:
  - Suggest a name for a small bakery.
  - Explain what a volcano is.
  - Give one tip for sleeping better.

# A drafter makes the model generate faster. Leaving out the model's own answers keeps this run short.
train_drafter: true
drafter_kwargs: {answers: data, num_train_epochs: 3, max_eval_prompts: 12}
