"""The tables that `scl evaluate` saved for a graph or image model. They hold no single answers, so none is paired."""

import json
from pathlib import Path
from typing import NamedTuple

from scl_hf.errors import InputError
from scl_hf.report.scoring import FORMAT_VERSION, Scores, table_cells


class SavedScores(NamedTuple):
    data: str
    weights: str | None
    scores: Scores

    def cells(self) -> list[tuple[str, ...]]:
        return table_cells(self.scores)


def saved_scores_in(folder: Path) -> list[SavedScores]:
    return sorted(map(_load, folder.glob("scores-*.json")), key=lambda saved: saved.data)


def _load(path: Path) -> SavedScores:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer scl-hf. Upgrade scl-hf.")
        name = record["data"].get("eval_dataset_name") or record["data"].get("dataset_name")
        data = f"the {record['split']} examples" + (f" of {Path(name).name}" if name else "")
        limit = f", at most {record['limit']:,}" if record["limit"] else ""
        saved = SavedScores(data + limit, record["weights"], record["scores"])
        saved.cells()  # fails here, with the file's name, if a score is no number
        return saved
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is damaged. Remove it, and run `scl evaluate` again.") from None
