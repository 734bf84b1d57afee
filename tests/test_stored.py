"""What a release stored still opens, and gives the outputs that were recorded with it."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

FORMATS = sorted(Path(__file__).with_name("stored").glob("format-*"))


@pytest.mark.parametrize("kind", ["model", "adapter"])
@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_model_gives_its_recorded_logits_and_tokens(folder, kind, monkeypatch):
    monkeypatch.chdir(folder)  # the adapter names its base by a relative path
    expected, ids = json.loads(Path("expected.json").read_text())[kind], torch.tensor([[0, 40, 41, 42]])
    model = AutoModelForCausalLM.from_pretrained(kind)
    assert model(input_ids=ids).logits[0, -1, :8].tolist() == pytest.approx(expected["logits"], abs=1e-4)
    tokens = model.generate(input_ids=ids, denoising_steps=5, max_new_tokens=12, eos_token_id=None)
    assert tokens[0].tolist() == expected["five_steps"]
