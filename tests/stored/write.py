"""Write the examples of today's stored formats that are missing: `python -m tests.stored.write`.

An example that has been released is never written again. Delete one only while its format is unreleased.
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import torch

from scl_hf import SCLForCausalLM
from scl_hf.report import plots
from tests import tiny
from tests.folders import interrupt
from tests.small import results, scl
from tests.test_stored import ANSWERING, STORED, count_with_drafts

TODAY = STORED / "format-2"


def unfinished():
    scl("train", "recipe.yaml", "--output_dir=unbroken")
    shutil.rmtree("unfinished")
    interrupt(2, "train", "recipe.yaml", "--output_dir=unfinished")
    Path("unfinished/expected.json").write_text(json.dumps({"eval_loss": results("unbroken")["eval_loss"]}))


def scores():
    scl("evaluate", "finished", "--dataset_name=rows.jsonl", "--limit=3", *ANSWERING, "--output_dir=evaluation")
    shutil.copytree(next(Path("evaluation").glob("*/results.json")).parent, "scores")


def predictions():
    scl("predict", "finished", "rows.jsonl", *ANSWERING)


def report():
    with patch.dict(plots.STYLE, {"savefig.dpi": 8}):
        scl("report", "nbody-finished", "--limit=0", "--output_dir=report")


def counting():
    """A model that follows each token with the next of the vocabulary, which only a trained drafter can guess."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny.backbone(**sizes)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
        layer.mlp.down_proj.weight.data.zero_()
    model.lm_head.weight.data = torch.nn.functional.normalize(model.model.embed_tokens.weight.data).roll(1, 0) * 8
    model.save_pretrained("counter")
    tiny.tokenizer().save_pretrained("counter")
    prompts = tiny.write_rows(Path("prompts.jsonl"), [{"prompt": f"{number} A"} for number in range(10)])
    keys = ("--max_new_tokens=24", "--max_steps=30", "--learning_rate=0.05", "--bf16=false", "--save_strategy=no")
    scl("train", "drafter", "--model_name_or_path=counter", "--dataset_name", prompts, *keys)
    SCLForCausalLM.from_pretrained("counter").save_pretrained("counting")
    Path("counting/expected.json").write_text(json.dumps({"passes": count_with_drafts("counting")[1]}))


if __name__ == "__main__":
    for write in (unfinished, scores, predictions, report, counting):
        if not (TODAY / write.__name__).exists():
            with tempfile.TemporaryDirectory() as scratch, chdir(scratch), patch.dict(os.environ, HOME=scratch):
                shutil.copytree(STORED / "format-1/runs", ".", dirs_exist_ok=True)
                write()
                shutil.copytree(write.__name__, TODAY / write.__name__)
