"""From the name of a data set to the sources of each of its splits."""

import glob
import logging
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from scl_hf.data.columns import Wanted
from scl_hf.data.record import without_outputs
from scl_hf.data.sources import READERS, ArrowSource, FileSource, PythonSource, Source, file_format
from scl_hf.data.split_names import split_of
from scl_hf.errors import InputError

logger = logging.getLogger(__name__)

# A split is opened only when it is used, because opening may mean downloading.
Splits = dict[str, Callable[[], list[Source]]]

_METADATA_FILES = {
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "config.json",
    "id2label.json",
}
_UNREADABLE = {".xlsx", ".xls", ".ods", ".arrow", ".zip", ".tar", ".zst", ".pkl"}
_NOTES = re.compile(r"(readme|licen[cs]e|copying|requirements)\b.*\.txt", re.IGNORECASE)
_FORMATS = "JSON, JSON Lines, CSV, TSV, Parquet or text"


@dataclass(frozen=True, kw_only=True)
class Location:
    """An entry of the `datasets` mixture."""

    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: Any = None
    split: str = "train"
    columns: list[str] | None = None
    fraction: float | None = None  # its share of the mixture
    weight: float | None = None  # the share of its own examples that is used


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_data(path: Path) -> bool:
    return path.is_file() and file_format(path.name) in READERS and path.name not in _METADATA_FILES


def _folder_files(folder: Path) -> list[Path]:
    return [Path(folder, name) for name in glob.glob("**/*", root_dir=folder, recursive=True)]


def _matching_files(pattern: str) -> list[Path]:
    path = Path(os.path.expanduser(pattern))
    if path.is_file():
        if file_format(path.name) not in READERS:
            raise InputError(f"{pattern} is not named like a {_FORMATS} file. Convert it, or correct its extension.")
        return [path]
    matches = _folder_files(path) if path.is_dir() else list(map(Path, glob.glob(str(path), recursive=True)))
    root = path if path.is_dir() else Path(*takewhile(lambda part: not glob.has_magic(part), path.parts))
    matches = without_outputs(root, matches)
    data = [match for match in matches if _is_data(match) and not _NOTES.fullmatch(match.name)]
    # Beside files of examples, plain text is more likely a note about them.
    if files := sorted([file for file in data if file_format(file.name) != ".txt"] or data):
        unread = {match for match in matches if file_format(match.name) in _UNREADABLE} | (set(data) - set(files))
        if unread:
            names = ", ".join(sorted(match.name for match in unread)[:10])
            logger.warning("%s: not read: %s. Convert them, or list .txt files in dataset_name.", pattern, names)
        return files
    if path.is_dir() or glob.has_magic(pattern):
        raise InputError(f"There is no {_FORMATS} file in {pattern}.")
    raise InputError(f"{pattern} does not exist (looked for {path.absolute()}).")


def _file_sources(files: list[Path]) -> list[Source]:
    return [FileSource(str(file), str(file), file_format(file.name)) for file in files]


def _folder_splits(folder: Path) -> Splits:
    files: dict[str, list[Path]] = {}
    for file in _matching_files(str(folder)):
        files.setdefault(split_of(file.relative_to(folder)), []).append(file)
    for split in sorted(files.keys() - {"train"}):
        names = textwrap.shorten(", ".join(str(file.relative_to(folder)) for file in files[split]), 300)
        logger.info("%s: the %s split, going by the names, is %s", folder, split, names)
    return {split: partial(_file_sources, paths) for split, paths in files.items()}


def _named_files(data_files: Any, folder: str) -> Splits:
    splits: Splits = {}
    for split, patterns in (data_files if isinstance(data_files, dict) else {"train": data_files}).items():
        paths = (os.path.join(folder, os.path.expanduser(pattern)) for pattern in listed(patterns))
        splits[split] = partial(_file_sources, [file for path in paths for file in _matching_files(path)])
    return splits


@contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # `datasets` passes on the errors of the hub client, of every file system and of every parser.
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n\n")[0]
        what = "cannot be loaded" if os.path.exists(path) else "is no local file or folder, and the hub gave no data"
        raise InputError(f"{path} {what}: {cause}") from error


def _saved_splits(folder: Path) -> Splits:
    from datasets import load_from_disk

    def sources(split: str) -> list[Source]:
        return [ArrowSource(f"{folder} ({split})", splits[split])]

    with _explained(str(folder)):
        saved = load_from_disk(str(folder))
    splits = saved if isinstance(saved, dict) else {"train": saved}
    return {split: partial(sources, split) for split in splits}


def _repository_splits(location: Location, path: str, streaming: bool) -> Splits:
    import datasets

    arguments = {"name": location.name, "data_dir": location.data_dir, "data_files": location.data_files}
    with _explained(path):
        builder = datasets.load_dataset_builder(path, **arguments)

    def sources(split: str) -> list[Source]:
        urls = [str(url) for url in builder.config.data_files[split]]
        custom = any(getattr(builder.config, key, None) for key in ("field", "names", "column_names"))
        with _explained(path):
            # `datasets` guesses the types in text formats, and would turn an answer of 007 into 7.
            if builder.name in ("json", "csv") and not custom and all(file_format(url) in READERS for url in urls):
                paths = urls if streaming else datasets.DownloadManager().download(urls)
                return [FileSource(url, str(file), file_format(url)) for url, file in zip(urls, paths, strict=True)]
            dataset = datasets.load_dataset(path, split=split, streaming=streaming, **arguments)
        return [(PythonSource if streaming else ArrowSource)(f"{location.path} ({split})", dataset)]

    return {str(split): partial(sources, split) for split in builder.config.data_files}


def _declares_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE) is not None


def find_splits(location: Location, streaming: bool, wanted: Wanted = ()) -> Splits:
    """The `wanted` columns tell the header and the separator of tables in text files."""

    def sources(opener: Callable[[], list[Source]]) -> list[Source]:
        return [replace(source, wanted=wanted) if isinstance(source, FileSource) else source for source in opener()]

    return {split: partial(sources, opener) for split, opener in _find_splits(location, streaming).items()}


def _find_splits(location: Location, streaming: bool) -> Splits:
    path = os.path.expanduser(location.path)
    folder = Path(path, location.data_dir or "")
    if path in ("json", "csv", "parquet", "text") and (location.data_files or location.data_dir):
        data_dir = os.path.expanduser(location.data_dir or "")
        return _named_files(location.data_files, data_dir) if location.data_files else _folder_splits(Path(data_dir))
    if not os.path.isdir(path):
        is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and file_format(path) not in READERS
        if is_hub_id and not os.path.exists(path):
            return _repository_splits(location, path, streaming)
        return _named_files(path, "")
    if location.name or _declares_configs(Path(path)):
        return _repository_splits(location, path, streaming)
    if location.data_files:
        return _named_files(location.data_files, str(folder))
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _saved_splits(folder)
    return _folder_splits(folder)
