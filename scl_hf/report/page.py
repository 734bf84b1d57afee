"""Putting the report together and writing it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from scl_hf.data.record import FileRecord, stamp
from scl_hf.errors import InputError
from scl_hf.report import plots
from scl_hf.report.comparison import COLUMNS
from scl_hf.report.measuring import measure_runs
from scl_hf.report.runs import read_runs
from scl_hf.report.sections import Section, held_out_sections, result_sections
from scl_hf.text import table

PAGE = "report.html"
RECORD = ".scl-report.json"


@dataclass(frozen=True)
class Report:
    path: Path
    sections: list[Section]
    tables: list[tuple[str, list[tuple[str, ...]]]]  # from `scl evaluate`: a title, and a header with its rows
    notes: list[str]  # what is left out, and why


def write_report(names: Sequence[str], output_dir: Path, limit: int) -> Report:
    """Compare the runs in `names` with the first. Each trained model is run on `limit` held-out examples."""
    runs, record = read_runs(names), _ReportRecord(output_dir, RECORD)
    record.check([PAGE, *(f"{name}.png" for name in plots.names())])
    if limit:
        measure_runs(runs, limit)
    sections = result_sections(runs) + held_out_sections(runs)
    drawn = plots.draw(runs, [comparison for section in sections for comparison in section.comparisons])
    notes = [f"{run.label}: {note}" for run in runs for note in dict.fromkeys(run.notes)]
    tables = [(f"{run.label} on {saved.data}", saved.cells()) for run in runs for saved in run.saved_scores]
    if not (sections or tables or drawn or notes):
        raise InputError("There are no logs and no scores to show. Run `scl evaluate MODEL --dataset_name FILE` first.")

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        runs=runs, sections=sections, plots=drawn, notes=notes, tables=tables, table=table, columns=COLUMNS
    )
    with record.writing("report", last=PAGE) as draft:
        (draft / PAGE).write_text(page, encoding="utf-8", errors="backslashreplace")
        for plot in drawn:
            (draft / f"{plot.name}.png").write_bytes(plot.png)
    return Report(output_dir / PAGE, sections, tables, notes)


class _ReportRecord(FileRecord):
    def migrate(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A report of format 1 has no record, but its page names its plots."""
        page = (self.path / PAGE).read_bytes() if (self.path / PAGE).is_file() else b""
        images = [f"{name}.png" for name in plots.names() if f'<figure id="{name}"'.encode() in page]
        names = [*images, PAGE] if b'content="scl report, format 1"' in page else []
        return {"files": {name: ["report", stamp(self.path / name)] for name in names}}
