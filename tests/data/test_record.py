import itertools
import json
import os
import shutil

import pytest

from scl_hf.data.outputs import model_folder, predictions_in
from scl_hf.data.record import FileRecord, stamp, without_outputs
from scl_hf.errors import InputError
from tests.folders import fill, snapshot

OLD = {"config.json": b"old", "stale.bin": b"old", "same.txt": b"same", "sub/gone.bin": b"old"}
NEW = {"config.json": b"new", "fresh.bin": b"new", "same.txt": b"same", "other/head.bin": b"new"}
MINE = {"notes.txt": b"mine", "sub/notes.txt": b"mine"}


def write(folder, files):
    with FileRecord(folder, "_run.json").writing("model", last="config.json") as draft:
        fill(draft, files)


def content(folder):
    return {name: value for name, value in snapshot(folder).items() if name != "_run.json"}


def test_a_kill_at_any_change_of_the_folder_leaves_the_old_files_or_the_new(tmp_path, monkeypatch):
    """A copy of the folder from just before each change is what a kill at that moment would leave."""
    folder, copies, numbers = fill(tmp_path / "out", MINE), [], itertools.count()
    write(folder, OLD)

    def copying(change):
        def changed(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(next(numbers))))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        write(folder, NEW)
    outcomes = []
    for copy in copies:
        record = FileRecord(copy, "_run.json")
        with record.locked():
            record.save()
        outcomes.append([OLD | MINE, NEW | MINE].index(content(copy)))
        with record.locked():
            record.remove("model")
        assert content(copy) == MINE
    assert len(outcomes) >= 8
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_an_edited_file_is_neither_replaced_nor_deleted_and_the_new_work_is_kept(tmp_path):
    write(tmp_path, OLD)
    fill(tmp_path, {"config.json": b"odd", "stale.bin": b"odd"})
    with pytest.raises(InputError, match=r"config\.json has changed .* The new files are in \S+unsaved-"):
        write(tmp_path, NEW)
    assert snapshot(next(tmp_path.glob("unsaved-*"))) == NEW
    (tmp_path / "config.json").unlink()
    write(tmp_path, NEW)
    assert (tmp_path / "stale.bin").read_bytes() == b"odd"


def test_the_stamp_of_a_large_file_sees_a_change_anywhere_that_spans_a_256th(tmp_path):
    stamps, size = set(), 1 << 27
    for start in (0, size // 3, size - size // 256):
        with (tmp_path / "weights").open("wb") as file:
            file.truncate(size)
            file.seek(start)
            file.write(b"x" * (size // 256))
        stamps.add(stamp(tmp_path / "weights"))
    assert len(stamps) == 3


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([1], "damaged, or is not ours"),
        ({"format_version": 2, "files": {"../secret": ["model", "1"]}}, "damaged, or is not ours"),
        ({"format_version": 3}, "newer scl-hf"),
    ],
)
def test_a_record_that_we_cannot_trust_is_refused(tmp_path, stored, message):
    (tmp_path / "_run.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=message):
        write(tmp_path, NEW)


def test_our_outputs_are_not_data(tmp_path):
    data = {"train.jsonl": b"", "more/a.jsonl": b"", "test/a.png": b""}
    fill(tmp_path, data | {"run/log.json": b"", "export/config.json": b"", "export/model.safetensors": b""})
    fill(tmp_path, {"_evaluation/scores/answers.jsonl": b""})
    write(tmp_path / "run", OLD)
    write(tmp_path, NEW)
    with predictions_in(tmp_path / "test") as outputs:
        (outputs / "a.png.predicted.png").touch()
    found = without_outputs(tmp_path, (tmp_path / name for name in snapshot(tmp_path)))
    assert set(found) == {tmp_path / name for name in data}


def test_inputs_of_one_name_get_outputs_of_their_own_in_one_command_or_in_several(tmp_path):
    for names in (["a/x"], ["b/x"], ["a/x"], ["c/x", "c/X"], ["a/x", "d/x"]):
        with predictions_in(tmp_path / "out") as outputs:
            for name, (path,) in zip(names, outputs.paths([tmp_path / name for name in names], [".txt"]), strict=True):
                path.write_text(name)
    written = {name: text.decode() for name, text in snapshot(tmp_path / "out").items() if name.endswith(".txt")}
    assert written.pop("x.txt") == "a/x"
    assert set(written.values()) == {"a/x", "b/x", "c/x", "c/X", "d/x"}
    assert len({name.lower() for name in written}) == 5


def test_a_model_joins_the_files_of_its_folder_but_never_another_model(tmp_path):
    inode = fill(tmp_path, MINE).stat().st_ino
    with model_folder(tmp_path) as draft:
        fill(draft, NEW)
    assert (snapshot(tmp_path), tmp_path.stat().st_ino) == (MINE | NEW, inode)
    with pytest.raises(InputError, match=r"already holds a model's config\.json"), model_folder(tmp_path):
        pass
