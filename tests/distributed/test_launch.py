"""The shipped accelerate configs, on CPUs over loopback, against one process."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from benchmarks.launching import CONFIGS
from scl_hf import SCLForCausalLM
from scl_hf.cli.main import main
from tests import tiny
from tests.distributed.launching import generations, launch_script
from tests.lm import architectures

pytestmark = pytest.mark.slow
ROWS_A_STEP = 8
LORA = ["--use_peft", "--lora_dropout=0", "--lora_r=4", "--activation_checkpointing"]


@pytest.fixture(autouse=True)
def uneven(recipe, tmp_path):
    """Rows of very different lengths, and 11 to evaluate, which 2 and 8 ranks cannot share evenly."""
    rows = tiny.rows(27)
    for row in rows[::5]:
        row["output"] *= 8
    tiny.write_rows(tmp_path / "rows.jsonl", rows)
    values = yaml.safe_load(Path(recipe).read_text())
    # With Adam's usual epsilon, rounding noise in a gradient near zero would become a full step.
    values |= {"eval_size": 11, "per_device_eval_batch_size": 2, "adam_epsilon": 1e-4}
    Path(recipe).write_text(yaml.safe_dump(values))


def launch(config, ranks, recipe, folder, *words, accumulation=1, rows=ROWS_A_STEP):
    batch = [f"--per_device_train_batch_size={rows // ranks // accumulation}"]
    batch += [f"--gradient_accumulation_steps={accumulation}"]
    launch_script(config, ranks, "rank.py", "train", recipe, "--output_dir", folder, *batch, *words)
    facts = json.loads((folder / "facts.json").read_text())
    if sharded := facts.pop("generations", None):
        model = SCLForCausalLM.from_pretrained(folder)
        assert sharded == [generations(model, rank) for rank in range(ranks)]
    return facts


def single(recipe, folder, *words, rows=ROWS_A_STEP):
    main(["train", recipe, "--output_dir", str(folder), f"--per_device_train_batch_size={rows}", "--use_cpu", *words])
    return folder


def assert_same_run(folder, reference, tolerance=1e-4):
    ours, expected = (
        json.loads((run / "trainer_state.json").read_text())["log_history"] for run in (folder, reference)
    )
    for key in ("loss", "label_loss", "consistency_loss", "grad_norm", "eval_loss"):
        assert tiny.logged(expected, key)
        assert tiny.logged(ours, key) == pytest.approx(tiny.logged(expected, key), rel=tolerance, abs=tolerance), key
    shapes = [
        {k: v.shape for k, v in load_file(next(run.glob("*.safetensors"))).items()} for run in (folder, reference)
    ]
    assert shapes[1].items() <= shapes[0].items()
    if tolerance <= 1e-4:
        models = [SCLForCausalLM.from_pretrained(run) for run in (folder, reference)]
        torch.testing.assert_close(*map(tiny.logits, models), rtol=0, atol=1e-3)
        torch.testing.assert_close(*(model.scl_head.state_dict() for model in models), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("config", "ranks", "tied", "wrapper", "stage"),
    [
        ("ddp", 2, True, "DistributedDataParallel", None),
        ("zero1", 2, False, "DeepSpeedEngine", 1),
        ("zero2", 2, True, "DeepSpeedEngine", 2),
        ("zero3", 2, True, "DeepSpeedEngine", 3),
        ("zero3", 8, False, "DeepSpeedEngine", 3),
        ("zero3-offload", 2, False, "DeepSpeedEngine", 3),
        ("fsdp2", 2, True, "FSDPSCLForCausalLM", None),
        ("fsdp2", 2, False, "FSDPSCLForCausalLM", None),
    ],
)
def test_ranks_follow_the_trajectory_of_one_process(recipe, tmp_path, config, ranks, tied, wrapper, stage):
    base = ["--model_name_or_path", tiny.save_backbone(tmp_path / "base", tie_word_embeddings=tied)]
    facts = launch(config, ranks, recipe, tmp_path / "many", *base, accumulation=2 if ranks == 2 else 1)
    sharding = {"stage": stage, "loaded_whole": stage != 3, "released": stage == 3}
    assert facts == {"wrapper": wrapper, "ranks": ranks, "dealt": True, **sharding}
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *base))


@pytest.mark.parametrize(
    ("config", "wrapper"),
    [("ddp", "DistributedDataParallel"), ("zero3", "DeepSpeedEngine"), ("fsdp2", "FSDPCausalLMAdapter")],
)
def test_lora_follows_the_trajectory_of_one_process(recipe, tmp_path, config, wrapper):
    assert launch(config, 2, recipe, tmp_path / "many", *LORA)["wrapper"] == wrapper
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *LORA))


def test_zero3_trains_a_hybrid_on_packs_on_the_general_path_and_restores_the_best_head(recipe, tmp_path):
    architectures.backbone("lfm2").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    words = ["--model_name_or_path", str(tmp_path / "base"), "--packing", "--max_length=400", "--max_steps=2"]
    words += [
        "--save_steps=1",
        "--eval_strategy=steps",
        "--eval_steps=1",
        "--load_best_model_at_end",
        "--greater_is_better",
    ]
    assert launch("zero3", 2, recipe, tmp_path / "many", *words, rows=2)["released"]
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *words, rows=2))
    heads = [load_file(tmp_path / "many" / folder / "scl/head.safetensors") for folder in (".", "checkpoint-1")]
    assert heads[0]["down"].any()
    torch.testing.assert_close(*heads)


@pytest.mark.parametrize(("config", "tied"), [("zero3", False), ("fsdp2", True)])
def test_sharded_lora_trains_experts_and_taught_tokens(recipe, tmp_path, config, tied):
    sizes = {"vocab_size": tiny.VOCABULARY + 2, "tie_word_embeddings": tied}
    base = tiny.save_backbone(tmp_path / "base", "qwen3_moe", **architectures.EXPERTS | sizes)
    tiny.chat_tokenizer().save_pretrained(base)
    # The router loss is a statistic of each micro-batch, so it would depend on the number of ranks.
    words = ["--model_name_or_path", base, *LORA, "--router_aux_loss_coef=0", "--max_steps=2"]
    launch(config, 2, recipe, tmp_path / "many", *words)
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *words))
    names = "".join(load_file(tmp_path / "many" / "adapter_model.safetensors"))
    assert all(part in names for part in ("experts.lora_B", "trainable_tokens_delta"))


def test_zero3_goes_on_from_an_scl_model_when_ranks_have_64_320_or_no_labels(recipe, tmp_path):
    tiny.model().save_pretrained(tmp_path / "scl")
    tiny.tokenizer().save_pretrained(tmp_path / "scl")
    words = ["--model_name_or_path", str(tmp_path / "scl"), "--task", "tests.distributed.lopsided:Lopsided"]
    words += ["--train_sampling_strategy=sequential"]
    launch("zero3", 2, recipe, tmp_path / "many", *words, rows=2)
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *words, rows=2))


@pytest.mark.parametrize(("config", "lora"), [("zero3", []), ("zero3", LORA), ("fsdp2", [])])
def test_bf16_sharding_checkpointing_and_accumulation_train_and_resume(recipe, tmp_path, config, lora):
    weights = "adapter_model.safetensors" if lora else "model.safetensors"
    words = ["--bf16", "--activation_checkpointing", "--save_steps=3", "--eval_on_start", "--learning_rate=1e-3"]
    words += ["--head_learning_rate=1e-3", *lora, "--sample_prompts", "Say red"]
    launch(config, 2, recipe, tmp_path / "many", *words, accumulation=2)
    assert_same_run(tmp_path / "many", single(recipe, tmp_path / "one", *words, "--bf16=false"), tolerance=0.05)

    # It resumes from step 3, in the middle of the second epoch.
    shutil.copytree(tmp_path / "many", tmp_path / "resumed")
    (tmp_path / "resumed" / "checkpoint-4" / "complete").unlink()
    (tmp_path / "resumed" / weights).unlink()
    record = tmp_path / "resumed" / "_run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
    launch(config, 2, recipe, tmp_path / "resumed", *words, accumulation=2)
    saved = [load_file(tmp_path / run / weights) for run in ("many", "resumed")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_the_module_runs_under_the_single_device_config(recipe, tmp_path):
    tiny.python(
        "-m", "accelerate.commands.launch", "--config_file", CONFIGS / "single.yaml", "-m", "scl_hf", "train", recipe
    )
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_configs_default_to_eight_processes():
    processes = {path.stem: yaml.safe_load(path.read_text())["num_processes"] for path in CONFIGS.glob("*.yaml")}
    assert processes == dict.fromkeys(["ddp", "zero1", "zero2", "zero3", "zero3-offload", "fsdp2"], 8) | {"single": 1}
