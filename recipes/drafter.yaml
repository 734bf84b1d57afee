# A drafter for an existing model or adapter. Pass --model_name_or_path and --dataset_name: examples, or prompts alone.
# The drafter of a local model goes into that model's folder drafter/, where it is found by itself.
task: drafter
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: "{recipe_dir}/data/quickstart.jsonl"
