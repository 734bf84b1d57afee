"""What a model has computed for each sequence, kept as it comes so that an interrupted command can go on."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from scl_hf.data.hashing import hash_values


class AnswerCache:
    """Files of JSON lines, one a process, named for all that their values depend on besides the sequence."""

    def __init__(self, folder: Path, key: str, rank: int = 0) -> None:
        self.folder, self.pattern, self.path = folder, f"{key}-rank*.jsonl", folder / f"{key}-rank{rank}.jsonl"
        self.values: dict[str, Any] = {}
        for line in (line for path in folder.glob(self.pattern) for line in path.read_bytes().splitlines()):
            with suppress(ValueError, TypeError):  # a kill may cut the last line
                self.values.update([json.loads(line)])

    def get(
        self, task: str, inputs: Sequence[Any], compute: Callable[[list[Any]], Iterable[tuple[int, Any]]]
    ) -> list[Any]:
        """The value of each input. `compute` gets those that have none, and yields indices and values in any order."""
        keys = [hash_values(task, value) for value in inputs]
        missing = {key: value for key, value in zip(keys, inputs, strict=True) if key not in self.values}
        if order := list(missing):
            self.folder.mkdir(parents=True, exist_ok=True)
            done = len(keys) - len(order)
            with (
                self.path.open("a", buffering=1) as file,
                tqdm(None, task, len(keys), initial=done, smoothing=0) as bar,
            ):
                file.write("\n")
                for index, value in compute(list(missing.values())):
                    self.values[order[index]] = value
                    file.write(json.dumps([order[index], value]) + "\n")
                    bar.update()
        return [self.values[key] for key in keys]

    def delete(self) -> None:
        for path in self.folder.glob(self.pattern):
            path.unlink()
        with suppress(OSError):
            self.folder.rmdir()
