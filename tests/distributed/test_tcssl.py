"""TC-SSL on 2 ranks, where a head or an adapter trains in the classifier's place."""

from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests import small
from tests.distributed.launching import launch_script


@pytest.mark.slow
@pytest.mark.parametrize("key", ["freeze_backbone", "use_peft"])
def test_two_ranks_end_with_the_same_classifier(key, tmp_path):
    small.save_classifier("vit", base := tmp_path / "base")
    recipe = Path(small.recipe("tcssl", tmp_path))
    keys = {key: True, "linear_probe": True, "model_name_or_path": str(base)}
    recipe.write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | keys))
    launch_script("ddp", 2, "task_rank.py", recipe, tmp_path / "many")
    first, second = (load_file(tmp_path / f"many.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["classifier.weight"], load_file(tmp_path / "many/linear_probe.safetensors")["weight"])
