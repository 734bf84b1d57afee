"""The record of the files that we wrote in a folder. Only those are ever replaced, deleted or uploaded."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from scl_hf.data.hashing import hash_bytes
from scl_hf.errors import InputError, explaining_failed_writes

FORMAT_VERSION = 2
RUN_RECORD = "_run.json"
PREDICTIONS_RECORD = ".scl-predictions.json"
IN_MODEL = "_evaluation"  # where scores and cached answers go in a model's folder
_BLOCKS, _BLOCK_SIZE = 256, 1 << 18


class Entry(NamedTuple):
    group: str  # files that are written, replaced and deleted together, such as a model's
    stamp: str


def stamp(path: Path) -> str | None:
    """A file's size and hash, which outlive a copy of the folder. Above 64 MiB, evenly spread blocks are hashed."""
    if not path.is_file():
        return None
    size = path.stat().st_size
    with path.open("rb") as file:
        starts = range(0, size, max(_BLOCK_SIZE, size // _BLOCKS))
        return f"{size}-{hash_bytes(file.read(_BLOCK_SIZE) for start in starts if file.seek(start) == start)}"


def file_names(folder: Path) -> Iterator[str]:
    return (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file())


class FileRecord:
    """The record `name` in the folder `path`. A file stays ours for as long as it has the stamp that we gave it.

    Files are written in a draft folder, entered in the record and only then moved into place. So a kill at any moment
    leaves either a draft to discard or moves to finish, and `locked` does both.
    """

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.draft = path / f"{name}.draft"
        self._is_locked = False
        self._load()

    def migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The content of an older record, or of none, in today's format."""
        return stored

    def _load(self) -> None:
        file = self.path / self.name
        try:
            stored = json.loads(file.read_bytes()) if os.path.lexists(file) else {"format_version": 0}
            version = stored.pop("format_version")
            if version <= FORMAT_VERSION:
                self.facts: dict[str, Any] = stored if version == FORMAT_VERSION else self.migrate(stored)
                self.files, self._arriving, self._leaving = (
                    _entries(self.facts.pop(key, {})) for key in ("files", "arriving", "leaving")
                )
        except (ValueError, TypeError, KeyError, AttributeError):
            raise InputError(f"{file} is damaged, or is not ours. Move it, or choose another folder.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a newer scl-hf. Upgrade, or choose another folder.")

    def save(self) -> None:
        moves = {"arriving": self._arriving, "leaving": self._leaving} if self._arriving else {}
        content = {"format_version": FORMAT_VERSION, **self.facts, "files": self.files, **moves}
        scratch = self.path / f"{self.name}.part"
        with explaining_failed_writes(self.path):
            scratch.write_text(json.dumps(content, indent=1), encoding="utf-8")
        scratch.replace(self.path / self.name)

    def names(self, group: str) -> list[str]:
        return [name for name, entry in self.files.items() if entry.group == group]

    def owns(self, name: str) -> bool:
        return name in self.files and self.files[name].stamp == stamp(self.path / name)

    def obstacle(self, name: str) -> Path | None:
        """The user's file that writing `name` would replace, or that stands where it needs a folder."""
        folders = (self.path / parent for parent in PurePath(name).parents)
        if found := next((path for path in folders if os.path.lexists(path) and not path.is_dir()), None):
            return found
        return self.path / name if os.path.lexists(self.path / name) and not self.owns(name) else None

    def check(self, names: Iterable[str]) -> None:
        """Refuse to write `names` over the user's files."""
        for name in names:
            if path := self.obstacle(name):
                whose = "has changed since scl-hf wrote it" if name in self.files else "was not written by scl-hf"
                raise InputError(f"{path} {whose}, and would be replaced. Move it, or choose another output folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system lifts the lock of a process that is killed."""
        if self._is_locked:
            yield
            return
        with ExitStack() as stack:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, self.path)
            lock = self.path / f"{self.name}.lock"
            try:
                stack.enter_context(FileLock(lock, blocking=False))
            except Timeout:
                raise InputError(
                    f"Another scl-hf process is writing to {self.path}. Wait for it, or choose another output folder."
                ) from None
            stack.callback(lock.unlink, missing_ok=True)
            stack.callback(setattr, self, "_is_locked", False)
            self._is_locked = True
            self._load()
            self._finish_moves()
            yield

    @contextmanager
    def writing(self, group: str, *, last: str = "", keep: bool = False) -> Iterator[Path]:
        """Yield an empty folder, whose files then take the place of `group`'s, or join them if `keep` is set.

        The file named `last` arrives last and is deleted first, so that it can mark the group as whole.
        """
        with self.locked():
            self._finish_moves()
            try:
                with explaining_failed_writes(self.path, self.draft):
                    self.draft.mkdir()
                    yield self.draft
                self._enter(group, last, keep)
            finally:
                self._finish_moves()

    def write_text(self, name: str, text: str) -> None:
        with self.writing(name) as draft:
            self.check([name])
            (draft / name).write_text(text, encoding="utf-8")

    def _enter(self, group: str, last: str, keep: bool) -> None:
        names = sorted(file_names(self.draft), key=lambda name: (name == last or PurePath(name).name == last, name))
        try:
            self.check(names)
        except InputError as error:  # the file came during the work, which must not be lost either
            spare = self.draft.rename(self.path / f"unsaved-{uuid.uuid4().hex[:8]}")
            raise InputError(f"{error} The new files are in {spare}.") from None
        arriving = {name: Entry(group, str(stamp(self.draft / name))) for name in names}
        self._leaving = {name: self.files[name] for name in self.names(group) if not (keep or name in arriving)}
        self._arriving = arriving
        try:
            self.save()
        except BaseException:
            self._load()  # nothing may move unless the stored record says so
            raise

    def _finish_moves(self) -> None:
        if self._arriving:
            self._delete(list(self._leaving))
            for name, entry in self._arriving.items():
                if (self.draft / name).exists() and not self.obstacle(name):
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(self.draft / name, self.path / name)
                self.files.pop(name, None)
                self.files[name] = entry
            self._arriving, self._leaving = {}, {}
            self.save()
        shutil.rmtree(self.draft, ignore_errors=True)

    def remove(self, group: str) -> None:
        self._delete(self.names(group))
        self.save()

    def forget(self, group: str) -> None:
        """Leave the files of `group` to the user."""
        self.files = {name: entry for name, entry in self.files.items() if entry.group != group}
        self.save()

    def _delete(self, names: list[str]) -> None:
        for name in reversed(names):
            folders = [self.path / parent for parent in PurePath(name).parents[:-1]]
            if not any(folder.is_symlink() for folder in folders):  # what lies behind a link, the user has moved there
                if self.owns(name):
                    (self.path / name).unlink()
                for folder in folders:
                    _remove_if_empty(folder)
            self.files.pop(name, None)


def _entries(stored: dict[str, list[str]]) -> dict[str, Entry]:
    if any(PurePath(name).is_absolute() or ".." in PurePath(name).parts for name in stored):
        raise ValueError("a name leads out of the folder")
    return {name: Entry(*entry) for name, entry in stored.items()}


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def without_outputs(root: Path, files: Iterable[Path]) -> list[Path]:
    """Those `files` under `root` that can be data: not ours, and in no run's or model's folder."""
    files = list(files)
    folders = {parent for file in files for parent in file.parents if parent.is_relative_to(root)}
    runs = {folder for folder in folders - {root} if (folder / RUN_RECORD).exists() or _holds_model(folder)}
    records = [
        FileRecord(folder, name)
        for folder in folders - runs
        for name in (RUN_RECORD, PREDICTIONS_RECORD)
        if (folder / name).exists()
    ]
    ours = {record.path / name for record in records for name in (record.name, *record.files)}
    skipped = runs | {record.draft for record in records}
    skipped |= {record.path / IN_MODEL for record in records if record.name == RUN_RECORD}
    return [file for file in files if file not in ours and skipped.isdisjoint(file.parents)]


def _holds_model(folder: Path) -> bool:
    return any(folder.glob("*config.json")) and any(folder.glob("*model*.safetensors"))
