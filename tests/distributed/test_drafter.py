"""The drafter's stage after a fine-tune on several ranks."""

import json

import pytest
import torch

from scl_hf import Drafter
from scl_hf.cli.main import main
from tests import tiny
from tests.distributed.launching import launch_script

pytestmark = pytest.mark.slow
STAGE = {"max_steps": 2, "max_new_tokens": 5, "max_examples": 8, "max_eval_prompts": 3, "logging_steps": 1}


@pytest.mark.parametrize("config", ["ddp", "zero3"])
def test_two_ranks_train_the_drafter_that_one_process_would(config, recipe, tmp_path):
    words = ["--train_drafter", "--drafter_kwargs", json.dumps(STAGE), "--max_steps=1"]
    launch_script(config, 2, "rank.py", "train", recipe, *words)
    stage, single = tmp_path / "out/drafter", tmp_path / "single"
    main(["train", str(stage / "recipe.yaml"), "--output_dir", str(single), "--per_device_train_batch_size=8"])
    ours, expected = (json.loads((run / "trainer_state.json").read_text())["log_history"] for run in (stage, single))
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.logged(expected, key)
        assert tiny.logged(ours, key) == pytest.approx(tiny.logged(expected, key), rel=1e-3), key
    torch.testing.assert_close(
        *(Drafter.from_pretrained(run).state_dict() for run in (stage, single)), atol=1e-3, rtol=0
    )
