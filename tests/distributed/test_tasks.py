"""The graph and image tasks on 2 ranks."""

import pytest
import torch
from safetensors.torch import load_file

from tests import small
from tests.distributed.launching import launch_script

pytestmark = pytest.mark.slow


def flat(table):
    return {(row, name): value for row, cells in table.items() for name, value in cells.items() if name != "seconds"}


@pytest.mark.parametrize("task", ["nbody", "mis", "segmentation", "tcssl"])
def test_two_ranks_agree_with_each_other_and_score_as_one_process_does(task, tmp_path):
    recipe, folder = small.recipe(task, tmp_path), tmp_path / "many"
    launch_script("ddp", 2, "task_rank.py", recipe, folder)
    first, second = (load_file(f"{folder}.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert task != "tcssl" or (len(first["selected"]) and first["consistency"].any())

    if task in ("nbody", "mis"):  # the others have BatchNorm, which sees each rank's batch
        small.scl("train", recipe)
        torch.testing.assert_close(first, load_file(tmp_path / "out/model.safetensors"), rtol=0, atol=1e-4)

    words = ["--split=validation", *["--solver_seconds=0"] * (task == "mis")]  # an odd number of examples
    launch_script("ddp", 2, "task_rank.py", recipe, folder, "--output_dir", tmp_path / "two", *words)
    expected = flat(small.scores(folder, tmp_path / "one", *words))
    assert flat(small.saved_scores(tmp_path / "two")) == pytest.approx(expected, abs=1e-5)
    if task != "mis":
        (loss,) = (value for key, value in expected.items() if "loss" in key)
        assert small.results(folder)["eval_loss"] == pytest.approx(loss, abs=1e-5)
