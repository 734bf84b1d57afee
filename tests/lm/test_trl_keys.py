"""Recipes in the shapes that alignment-handbook and open-r1 publish, with only the model and the data replaced."""

import json
import logging

import pytest
import yaml
from transformers import AutoTokenizer

from scl_hf.cli.main import main
from scl_hf.errors import InputError
from scl_hf.training.recipe import load_recipe
from tests import tiny
from tests.hub import TOKEN

CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MOODS = "{{ '[calm]' if enable_thinking is defined and not enable_thinking else '[pensive]' }}" + CHATML
TAGGED = "{% for turn in messages %}\n{{ '<|' ~ turn.role ~ '|>\n' ~ turn.content ~ eos_token }}\n{% endfor %}"
TAGGED += "{% if add_generation_prompt %}\n{{ '<|assistant|>' }}\n{% endif %}"
COMMON = """
model_name_or_path: org/model
model_revision: main
torch_dtype: bfloat16
attn_implementation: flash_attention_2
dataset_num_proc: 48
bf16: true
gradient_accumulation_steps: 2
gradient_checkpointing: true
hub_model_id: owner/tuned
hub_strategy: every_save
learning_rate: 3.0e-04
log_level: passive
logging_strategy: steps
max_steps: -1
num_train_epochs: 1
output_dir: data/tuned
overwrite_output_dir: true
per_device_train_batch_size: 4
push_to_hub: true
report_to: [tensorboard, wandb]
seed: 42
warmup_ratio: 0.1
"""
COSINE = {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}
SHAPES = {
    "smollm2": {
        **{"dataset_name": "org/talk", "dataset_config": "all", "dataset_train_split": "train"},
        **{"dataset_test_split": "test", "do_eval": True, "eval_strategy": "epoch", "remove_unused_columns": True},
        **{"chat_template": CHATML, "gradient_checkpointing_kwargs": {"use_reentrant": False}, "save_strategy": "no"},
    },
    "smollm3": {
        "dataset_mixture": {
            "datasets": [
                {"id": "a.jsonl", "split": "train", "columns": ["messages", "chat_template_kwargs"], "weight": 1},
                {"id": "b.jsonl", "split": "train", "columns": ["messages", "chat_template_kwargs"], "weight": 0.5},
            ],
            "seed": 0,
        },
        **{"chat_template": MOODS, "eos_token": "<|im_end|>", "assistant_only_loss": True, "trust_remote_code": True},
        **{"packing": True, "packing_strategy": "ffd", "max_length": 256, "use_liger_kernel": True, **COSINE},
        **{"gradient_checkpointing_kwargs": {"use_reentrant": True}, "average_tokens_across_devices": True},
    },
    "zephyr-qlora": {
        "dataset_mixture": {
            "datasets": [{"id": name, "columns": ["messages"], "weight": 1.0} for name in ("a.jsonl", "b.jsonl")],
            "test_split_size": 3,
            "seed": 0,
        },
        **{"load_in_4bit": True, "use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj", "down_proj"]},
        **{"chat_template": TAGGED, "do_eval": True, "eval_strategy": "epoch", "save_steps": 1, "save_total_limit": 1},
    },
    "open-r1": {
        **{"dataset_name": "org/thoughts", "dataset_config": "all", "chat_template": CHATML, "use_liger": True},
        **{"eos_token": "<|im_end|>", "packing": False, "max_length": 32768, "eval_strategy": "no", **COSINE},
    },
}


def chats(word, count):
    turns = [[("user", f"{word} {n}?"), ("assistant", f"{n}.")] for n in range(count)]
    return [
        {
            "messages": [{"role": role, "content": text} for role, text in chat],
            "chat_template_kwargs": {"enable_thinking": False},
            "source": word,
        }
        for chat in turns
    ]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "a.jsonl", chats("a", 20))
    tiny.write_rows(tmp_path / "b.jsonl", chats("b", 8))

    def write(keys):
        (tmp_path / "sft.yaml").write_text(COMMON + yaml.safe_dump(keys))
        return "sft.yaml"

    return write


@pytest.mark.parametrize("shape", SHAPES)
def test_a_public_recipes_shape_trains_and_pushes_at_the_first_launch(shape, write, backbone_folder, connected_hub):
    words = [f"--model_name_or_path={backbone_folder}", f"--hub_token={TOKEN}"]
    main(["train", write(SHAPES[shape]), *words, *["--dataset_name=a.jsonl"] * ("dataset_name" in SHAPES[shape])])
    with open("data/tuned/trainer_state.json") as file:
        assert json.load(file)["global_step"] >= 1
    tokenizer, chat = AutoTokenizer.from_pretrained("data/tuned"), chats("c", 1)[0]["messages"][:1]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert prompt.endswith("<|assistant|>\n" if shape == "zephyr-qlora" else "<|im_start|>assistant\n")
    assert any(name.endswith("model.safetensors") for name in connected_hub.repos["owner/tuned"])


def sizes(path, backbone_folder, *words):
    recipe = load_recipe(path, [f"--model_name_or_path={backbone_folder}", "--packing=false", *words])
    setup = recipe.task.build(recipe.options, recipe.args)
    texts = [setup.processing_class.decode(example["input_ids"]) for example in setup.train_dataset]
    return *(sum(f"\n{word} " in text for text in texts) for word in "ab"), len(setup.eval_dataset or ())


def test_a_weight_is_the_share_of_a_data_sets_own_examples(write, backbone_folder):
    assert sizes(write(SHAPES["smollm3"]), backbone_folder, "--eval_size=0") == (20, 4, 0)


def test_a_mixtures_test_share_is_held_out(write, backbone_folder):
    *trained, held_out = sizes(write(SHAPES["zephyr-qlora"]), backbone_folder)
    assert (sum(trained), held_out) == (25, 3)


def test_data_on_the_command_line_replaces_a_recipes_mixture(write, backbone_folder):
    assert sizes(write(SHAPES["zephyr-qlora"]), backbone_folder, "--dataset_name=a.jsonl") == (19, 0, 1)


def test_a_mixture_names_a_configuration_and_a_split_as_the_handbook_does(write):
    recipe = write({"dataset_mixture": {"datasets": [{"id": "talk", "config": "short", "split": "train_sft"}]}})
    assert load_recipe(recipe).options.datasets == [{"path": "talk", "name": "short", "split": "train_sft"}]


@pytest.mark.parametrize("mixture", [{"datasets": [{"path": "a"}]}, {"datasets": "a"}, "a", {"data": []}])
def test_a_malformed_mixture_is_named(write, mixture):
    with pytest.raises(InputError, match="dataset_mixture needs a list of datasets"):
        load_recipe(write({"dataset_mixture": mixture}))


def test_keys_that_only_ask_for_speed_get_one_line(write, caplog):
    with caplog.at_level(logging.INFO, "scl_hf"):
        recipe = load_recipe(write({"use_liger": True, "padding_free": True, "eval_packing": False}))
    (line,) = [record.message for record in caplog.records if "Not needed" in record.message]
    assert line.endswith("attn_implementation, padding_free, use_liger.")
    assert recipe.options.attn_implementation is None
