"""Opening users' tables, whatever the task."""

from scl_hf.data.hashing import digest
from scl_hf.data.options import DataOptions
from scl_hf.data.rows import Row, Rows, Stream, Table, as_rows
from scl_hf.data.splits import load_splits

__all__ = ["DataOptions", "Row", "Rows", "Stream", "Table", "as_rows", "digest", "load_splits"]
