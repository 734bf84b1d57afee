"""Putting the report together and writing it."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from scl_hf.errors import EXPECTED, InputError, one_line
from scl_hf.report import plots
from scl_hf.report.comparison import COLUMNS
from scl_hf.report.held_out import measure
from scl_hf.report.runs import Run, read_runs
from scl_hf.report.sections import Section, benchmark_sections, held_out_sections
from scl_hf.text import printable
from scl_hf.training.paths import without_home

logger = logging.getLogger(__name__)

PAGE = "report.html"
GENERATOR = "scl report, format 1"


@dataclass(frozen=True)
class Report:
    path: Path
    sections: list[Section]
    notes: list[str]  # what is left out, and why


def write_report(folders: Sequence[str], output_dir: Path, limit: int) -> Report:
    """Compare the runs in `folders` with the first. Each trained model is run on `limit` held-out examples."""
    runs, files = read_runs(folders), _own_files(output_dir)
    output_dir.mkdir(parents=True, exist_ok=True)
    for run in runs:
        if limit and run.recipe:
            _measure(run, limit)
    sections = held_out_sections(runs) + benchmark_sections(runs)
    drawn = plots.draw(runs, [comparison for section in sections for comparison in section.comparisons])
    notes = [f"{run.label}: {note}" for run in runs for note in run.notes]

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8")).render(
        generator=GENERATOR, runs=runs, sections=sections, plots=drawn, notes=notes, columns=COLUMNS
    )
    (output_dir / PAGE).write_text(page, encoding="utf-8", errors="backslashreplace")
    for path in files:
        path.unlink(missing_ok=True)  # an earlier report's plot would pass for this one's
    for plot in drawn:
        (output_dir / f"{plot.name}.png").write_bytes(plot.png)
    return Report(output_dir / PAGE, sections, notes)


def _own_files(output_dir: Path) -> list[Path]:
    """The plots of an earlier report. Other files with a report's names are the user's, and are not replaced."""
    page, images = output_dir / PAGE, [output_dir / f"{name}.png" for name in plots.names()]
    earlier = page.read_bytes() if page.is_file() else b""
    if f'content="{GENERATOR}"'.encode() not in earlier:
        foreign = [path for path in (page, *images) if path.exists()]
    else:
        foreign = [path for path in images if path.exists() and f'id="{path.stem}"'.encode() not in earlier]
    if foreign:
        raise InputError(f"{foreign[0]} is not from an earlier report. Move it, or choose another --output_dir.")
    return images


def _measure(run: Run, limit: int) -> None:
    logger.info("Running %s on its held-out examples", printable(run.label))
    try:
        run.held_out = measure(run.folder, limit)
    except EXPECTED as error:  # the logged curves need neither data nor weights
        reason = one_line(error)
        if isinstance(error, OSError):
            reason += " If the recipe names its model or data by a relative path, run this where you trained."
        reason = " ".join(map(without_home, reason.split()))
        run.notes.append(f"No held-out scores, hinted curves or curves by steps. {reason}")
