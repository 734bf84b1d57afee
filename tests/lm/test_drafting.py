import json
import logging
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

from scl_hf import Drafter, DrafterTrainer, DrafterTrainingArguments, SCLForCausalLM, SCLTrainer
from scl_hf.cli.main import main
from scl_hf.drafter.obstacles import obstacle_in_model
from scl_hf.drafter.training import BlockTrainer
from scl_hf.lm.data import choose_format, tokenize
from scl_hf.lm.drafting import examples
from tests import tiny
from tests.drafter import drafting
from tests.lm import architectures

SMALL = {"max_steps": 2, "max_new_tokens": 6, "max_eval_prompts": 2, "max_examples": 6}
STAGE = ["--train_drafter", "--drafter_kwargs", json.dumps(SMALL)]
PROMPT = {"input_ids": torch.tensor([[0, 5, 6, 7, 5, 6]]), "max_new_tokens": 6, "do_sample": False}


def arguments(folder, **overrides):
    return DrafterTrainingArguments(str(folder), **SMALL | {"disable_tqdm": True, "bf16": False} | overrides)


def widest_pass(model, **settings):
    """After the prompt's."""
    with drafting.passes(model) as shapes:
        tokens = model.generate(**PROMPT | settings)
    return max(width for _, width in shapes[1:]), tokens.tolist()


@pytest.mark.parametrize("words", [[], ["--use_peft"]], ids=["model", "adapter"])
def test_the_stage_adds_only_a_drafter_which_is_used_and_exported(recipe, tmp_path, words, capsys, caplog):
    out = tmp_path / "out"
    main(["train", recipe, *words, "--output_dir", str(tmp_path / "plain")])
    main(["train", recipe, *words, *STAGE])
    printed = capsys.readouterr().out
    assert "with prompt lookup" in printed
    assert "Tokens a second" in printed
    weights = [load_file(next(folder.glob("*.safetensors"))) for folder in (out, tmp_path / "plain")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert type(AutoModel.from_pretrained(out / "drafter")).__name__ == "MuseGlimmerAssistantModel"

    main(["export", str(out), str(tmp_path / "exported")])
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "exported").generate(**PROMPT).tolist()
    logging.getLogger("scl_hf").addHandler(caplog.handler)
    for folder in (out, tmp_path / "exported"):
        model = SCLForCausalLM.from_pretrained(folder)
        assert widest_pass(model, draft_tokens=3) == (4, stock)
        assert widest_pass(model, drafter=False) == (1, stock)
    assert "other weights" not in caplog.text


def test_the_recipe_gives_a_stock_model_a_drafter_from_prompts_alone(tmp_path, capsys, monkeypatch):
    folder = tiny.save_backbone(tmp_path / "model")
    before = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["instruction"]} for row in tiny.rows(6)])
    keys = [f"--{key}={value}" for key, value in (SMALL | {"objective": "supervised", "bf16": False}).items()]
    main(["train", "drafter", "--model_name_or_path", folder, "--dataset_name", data, *keys])
    assert {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()} == before
    assert Drafter.from_pretrained(f"{folder}/drafter").config.objective == "supervised"
    with pytest.raises(SystemExit, match="would replace the model"):
        main(["train", "drafter", "--model_name_or_path", folder, "--output_dir", folder])

    capsys.readouterr()
    drafts, answers, encode = [], set(), Drafter.encode
    monkeypatch.setattr(Drafter, "encode", lambda *inputs: drafts.append(1) or encode(*inputs))
    for choice in ("true", f"{folder}/drafter", "false"):
        drafts.clear()
        main(["generate", folder, "--prompt", "Say red", "--max_new_tokens=6", "--seed=0", "--drafter", choice])
        answers.add(capsys.readouterr().out)
        assert bool(drafts) == (choice != "false")
    assert len(answers) == 1


@pytest.mark.slow
def test_an_interrupted_stage_resumes_without_answering_again(recipe, tmp_path, monkeypatch):
    stage = ["--train_drafter", "--drafter_kwargs", json.dumps(SMALL | {"max_steps": 3, "save_steps": 1})]
    main(["train", recipe, *stage, "--output_dir", str(tmp_path / "whole")])
    steps, compute_loss = [], BlockTrainer.compute_loss

    def interrupted(self, model, *inputs, **keys):
        steps.extend([self.state.global_step] * model.training)
        if steps == [0, 1, 2]:
            raise OSError("The power failed.")
        return compute_loss(self, model, *inputs, **keys)

    monkeypatch.setattr(BlockTrainer, "compute_loss", interrupted)
    with pytest.raises(SystemExit, match="power"):
        main(["train", recipe, *stage])
    monkeypatch.delattr(examples, "generate_all")
    main(["train", recipe, *stage])
    assert steps == [0, 1, 2, 2]
    drafters = [Drafter.from_pretrained(tmp_path / name / "drafter").state_dict() for name in ("out", "whole")]
    torch.testing.assert_close(*drafters, atol=0, rtol=0)


def test_the_drafter_is_pushed_with_its_model_and_its_checkpoints_are_not(recipe, connected_hub):
    main(["train", recipe, *STAGE, "--push_to_hub", "--hub_model_id", "user/model"])
    pushed = {name for name in connected_hub.repos["user/model"] if name.startswith("drafter/")}
    assert {"drafter/config.json", "drafter/model.safetensors", "drafter/scl/head.safetensors"} <= pushed
    assert not any("checkpoint" in name for name in pushed)
    assert SCLForCausalLM.from_pretrained("user/model", cache_dir=Path(recipe).parent / "cache").drafter is not None


def test_a_mistake_in_the_stages_keys_is_refused_before_the_fine_tune(recipe, tmp_path):
    with pytest.raises(SystemExit, match="Did you mean answers"):
        main(["train", recipe, "--train_drafter", "--drafter_kwargs", "{answer: own}"])
    with pytest.raises(SystemExit, match="max_examples must be 2 or more"):
        main(["train", recipe, "--train_drafter", "--drafter_kwargs", "{max_examples: 0}"])
    assert not (tmp_path / "out").exists()


def test_the_python_api_trains_on_own_answers_and_saves_the_drafter_with_the_model(tmp_path):
    model, tokenizer, rows = tiny.model(), tiny.tokenizer(), tiny.rows(6)
    trainer = DrafterTrainer(model, arguments(tmp_path / "run", answers="own"), None, rows[:4], rows[4:], tokenizer)
    for example in trainer.train_dataset:
        prompt = torch.tensor([example["input_ids"][: example["labels"].count(-100)]])
        assert model.generate(prompt, max_new_tokens=6)[0].tolist() == example["input_ids"]
    trainer.train()
    model.drafter = trainer.model
    model.save_pretrained(tmp_path / "model")
    loaded = SCLForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(loaded.drafter.state_dict(), trainer.model.state_dict())
    assert not any("drafter" in name for name in loaded.state_dict())
    assert SCLTrainer(loaded, tiny.arguments(tmp_path / "more"), None, rows, None, tokenizer).model.drafter is None


def test_a_chat_is_learned_in_one_sequence_as_the_fine_tune_labels_it(tmp_path):
    tokenizer, args = tiny.tokenizer(), arguments(tmp_path)
    turns = zip(["user", "assistant"] * 2, ["Hi", "Hello", "Bye", "See you"], strict=True)
    rows = [{"messages": [{"role": role, "content": content} for role, content in turns]}]
    choose_format(tokenizer, rows, args)
    (source,) = examples.read_sources(rows, tokenizer, args, "train", 9)
    assert source.sequences == list(tokenize(rows, tokenizer, args))


def test_a_model_with_recurrent_layers_is_fine_tuned_and_gets_no_drafter(recipe, tmp_path, capsys):
    folder = tiny.save_backbone(tmp_path / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    main(["train", recipe, *STAGE, "--model_name_or_path", folder, "--max_steps=1"])
    assert "No drafter is trained" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="cannot use a drafter"):
        main(["train", "drafter", "--model_name_or_path", str(tmp_path / "out"), "--max_examples=4"])


def assert_drafts_as_it_decodes(model, folder):
    rows = [{"input_ids": [0, 5, 6, token], "labels": [-100, -100, -100, token]} for token in range(7, 10)]
    trainer = DrafterTrainer(model, arguments(folder), None, rows, None, tiny.tokenizer())
    model.drafter = trainer.model
    settings = {"suppress_tokens": [*range(5), *range(8, model.config.vocab_size)], "max_new_tokens": 12}
    width, tokens = widest_pass(model, draft_tokens=12, **settings)
    assert width > 1
    assert tokens == widest_pass(model, drafter=False, **settings)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", architectures.ALL)
def test_every_architecture_drafts_its_own_output_or_is_refused(name, tmp_path):
    model = SCLForCausalLM.from_backbone(architectures.backbone(name))
    if obstacle_in_model(model.backbone):
        assert name in (*architectures.GENERAL, "opt")  # this OPT projects its embeddings
    else:
        assert_drafts_as_it_decodes(model, tmp_path)


def test_a_model_of_format_1_can_get_a_drafter(tmp_path):
    model = SCLForCausalLM.from_pretrained(Path(__file__).parents[1] / "stored/format-1/model")
    assert_drafts_as_it_decodes(model, tmp_path)
