import json

import pytest

from tests.distributed.launching import launch_script
from tests.folders import fill, snapshot


@pytest.mark.slow
def test_all_ranks_share_a_refusal_and_each_ones_files_are_recorded(recipe, tmp_path):
    mine = {"train.log": b"mine", "checkpoint-best/model.safetensors": b"mine"}
    out, taken = fill(tmp_path / "out", mine), fill(tmp_path / "taken", {"tokenizer.json": b"mine"})
    launch_script("ddp", 2, "output_folder_rank.py", recipe, taken)
    record, files = json.loads((out / "_run.json").read_text()), snapshot(out)
    assert snapshot(taken) == {"tokenizer.json": b"mine"}
    assert mine.items() <= files.items()
    assert files.keys() - record["files"].keys() == {*mine, "_run.json"}
    (best,) = record["history"]
    assert {f"{best}/rng_state_0.pth", f"{best}/rng_state_1.pth"} <= files.keys()
    assert record["finished"]
