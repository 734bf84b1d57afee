"""What lm-eval's evaluator talks to: one process's share of the questions, and its cache of answers."""

import json
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

from accelerate.utils import gather, gather_object
from lm_eval.api.model import CachingLM
from sqlitedict import SqliteDict
from torch import Tensor

from scl_hf.data.cache import code_version
from scl_hf.data.hashing import hash_values
from scl_hf.errors import InputError


class CachedRank(CachingLM):
    """lm-eval's cache, holding JSON in place of pickles, in a file that is named for all that its answers depend on.

    The ranks are known here and not to the model, whose own exchanges would hang if one rank had nothing left to do.
    """

    def __init__(self, lm: Any, model_hash: str, folder: Path, processes: Any) -> None:
        self.lm, self.processes = lm, processes
        self.rank, self.world_size = processes.process_index, processes.num_processes
        code = [code_version(Path(__file__).parents[2] / package) for package in ("core", "lm", "evaluation")]
        libraries = [version(name) for name in ("lm-eval", "peft", "torch", "transformers")]
        key = hash_values(model_hash, lm.device.type, code, libraries)
        self.cache_db = str(folder / f"{key}-rank{self.rank}.db")
        try:
            with closing(sqlite3.connect(self.cache_db)) as database:  # SqliteDict would fail in another thread
                database.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            raise InputError(f"{self.cache_db} cannot be used ({error}). Delete it.") from error
        self.dbdict = SqliteDict(self.cache_db, autocommit=True, encode=json.dumps, decode=self._decode)
        lm.set_cache_hook(self.get_cache_hook())

    def _decode(self, stored: str | bytes) -> Any:
        try:
            return json.loads(stored)
        except ValueError:
            raise InputError(f"{self.cache_db} holds an answer that is not JSON. Delete the file.") from None

    def close(self) -> None:
        self.dbdict.close()

    def all_gather(self, tensor: Tensor) -> Any:
        return gather(tensor)

    def gather_object(self, value: Any, dst: int = 0) -> Any:
        return gather_object([value])

    def barrier(self) -> None:
        self.processes.wait_for_everyone()
