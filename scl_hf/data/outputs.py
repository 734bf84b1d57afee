"""The files that are written for a user: predictions and exported models."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from scl_hf.data.hashing import hash_values
from scl_hf.data.record import PREDICTIONS_RECORD, FileRecord
from scl_hf.errors import InputError

_EXPORT_RECORD = ".scl-export.json"
_MODEL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", "model.safetensors"),
    *("model.safetensors.index.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
)


class Predictions:
    """The folder of `scl predict`. It hands out paths to write to, whose files arrive when the command has finished."""

    def __init__(self, record: FileRecord) -> None:
        self._record = record
        self.folder = record.path  # for a hidden file that must outlive an interruption

    def __truediv__(self, name: str) -> Path:
        """Where to write the file `name`. Ask before the work, since a user's file of that name is refused."""
        self._record.check([name])
        (path := self._record.draft / name).parent.mkdir(parents=True, exist_ok=True)
        return path

    def __fspath__(self) -> str:
        return str(self._record.draft)

    def paths(self, inputs: Sequence[str | Path], endings: Sequence[str]) -> list[list[Path]]:
        """Each input's path with each ending. Folder names tell inputs of one name apart, also from earlier ones."""
        sources = [Path(os.path.abspath(path)) for path in inputs]
        root = Path(os.path.commonpath([source.parent for source in sources]))
        names = [self._claim(source, len(source.relative_to(root).parts)) for source in sources]
        paths = [[f"{name}{ending}" for ending in endings] for name in names]
        taken = {source.resolve() for source in sources}
        for name in (name for group in paths for name in group):
            if (path := self._record.path / name).resolve() in taken:
                raise InputError(f"A prediction would be written over the input {path}. Choose another --output_dir.")
        return [[self / name for name in group] for group in paths]

    def _claim(self, source: Path, depth: int) -> str:
        owners, owner = self._record.facts.setdefault("inputs", {}), hash_values(str(source))
        names = ["/".join(source.parts[-count:]) for count in range(depth, len(source.parts))]
        # Letter case tells no files apart on some systems.
        return next(x for x in (*names, f"{owner}/{source.name}") if owners.setdefault(x.casefold(), owner) == owner)

    def shown(self, text: str) -> str:
        """`text` with each path that was handed out replaced by the file's final one."""
        return text.replace(str(self._record.draft), str(self._record.path))


@contextmanager
def predictions_in(folder: Path) -> Iterator[Predictions]:
    record = FileRecord(folder, PREDICTIONS_RECORD)
    with record.writing("predictions", keep=True):
        yield Predictions(record)


@contextmanager
def model_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder to save a model in. Its files then join those in `destination`, which holds no model."""
    if destination.exists() and not destination.is_dir():
        raise InputError(f"{destination} is a file. Give a folder.")
    record = FileRecord(destination, _EXPORT_RECORD)
    with record.locked():
        for name in _MODEL_FILES:  # a loader would read them, whether or not the new model has such a file
            if record.obstacle(name):
                raise InputError(f"{destination} already holds a model's {name}. Move it, or choose another folder.")
        with record.writing("model", last="config.json") as draft:
            yield draft
        (destination / record.name).unlink()  # it was there to undo an interruption; the model is now the user's


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-](?![\d.]+$)", value) else value

    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows(map(cell, row) for row in [header, *rows])
