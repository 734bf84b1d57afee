"""Labelled graphs, generated or read from a folder, and kept on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm.auto import tqdm

from scl_hf.data.cache import kept
from scl_hf.data.hashing import hash_file, hash_values
from scl_hf.data.named_splits import SPLITS
from scl_hf.data.options import option
from scl_hf.errors import InputError
from scl_hf.tasks.mis.batch import Example, as_example
from scl_hf.tasks.mis.generators import GENERATORS
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.readers import read_graph
from scl_hf.tasks.mis.solvers import kamis

FORMAT_VERSION = 1  # raise it when the generators, the labels or the layout change
CHUNK = 50  # graphs in one entry of the cache, so that a stopped run keeps its labels


@dataclass(kw_only=True)
class GraphOptions:
    dataset_name: str = option("rb", "rb, er, or a folder with graph files in train/, validation/ and test/.")
    train_graphs: int | None = option(None, "How many to train on. Unset: 2,000, or all of the folder's.")
    validation_graphs: int | None = option(None, "Unset: 100, or all of the folder's.")
    test_graphs: int | None = option(None, "Unset: 500, or all of the folder's.")
    label_seconds: float = option(0.02, "KaMIS's time for a training graph.")
    reference_seconds: float = option(0.2, "KaMIS's time for a validation or test graph.")

    def __post_init__(self) -> None:
        for name in (*(f"{split}_graphs" for split in SPLITS), "label_seconds", "reference_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < np.inf:
                raise InputError(f"{name} must be above 0, not {value}.")


@dataclass
class LabelledGraphs:
    """Labelled when they are first read. Each source is what fixes a graph, and the function that makes it."""

    sources: list[tuple[object, Callable[[], Graph]]]
    seconds: float

    def fingerprint(self) -> str:
        """Not of the labels: a search against the clock finds other sets on another machine."""
        return hash_values([key for key, _ in self.sources])

    def __iter__(self) -> Iterator[Example]:
        for start in tqdm(range(0, len(self.sources), CHUNK), "Labelling graphs", unit_scale=CHUNK, delay=2):
            keys, makers = zip(*self.sources[start : start + CHUNK], strict=True)
            name = f"mis-{FORMAT_VERSION}-{hash_values(self.seconds, keys)}"
            arrays = load_file(kept(name, partial(_label, makers, self.seconds)) / "graphs.safetensors")
            yield from ({field: arrays[f"{field}.{index}"] for field in _FIELDS} for index in range(len(keys)))


def load_graphs(options: GraphOptions, split: str, limit: int | None = None) -> LabelledGraphs:
    """The first graphs of a split. A generated graph depends on its family, split and place alone."""
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. Use {', '.join(SPLITS)}.")
    count = getattr(options, f"{split}_graphs")
    sources: list[tuple[object, Callable[[], Graph]]]
    if (family := options.dataset_name.lower()) in GENERATORS:
        count = count or {"train": 2000, "validation": 100, "test": 500}[split]
        seeds = [(SPLITS.index(split), index) for index in range(count)]
        sources = [((family, seed), partial(GENERATORS[family], np.random.default_rng(seed))) for seed in seeds[:limit]]
    else:
        paths = graph_files(options.dataset_name, split)[:count][:limit]
        sources = [((path.suffixes, hash_file(str(path))), partial(read_graph, path)) for path in paths]
        for path in paths:  # a bad file is found before the solver spends its time
            read_graph(path)
    return LabelledGraphs(sources, options.label_seconds if split == "train" else options.reference_seconds)


def graph_files(dataset_name: str, split: str) -> list[Path]:
    folder = Path(dataset_name, split)
    paths = sorted(path for path in folder.glob("[!.]*") if path.is_file())
    if not paths:
        raise InputError(
            f"dataset_name: there are no graph files in {folder}. "
            "Give rb, er, or a folder with graphs in train/, validation/ and test/."
        )
    return paths


_FIELDS = ("degrees", "neighbours", "labels")


def _label(makers: tuple[Callable[[], Graph], ...], seconds: float, folder: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    for index, make in enumerate(makers):
        graph = make()
        example = as_example(graph, kamis(graph, seconds))
        arrays |= {f"{name}.{index}": example[name].astype(np.min_scalar_type(len(graph))) for name in _FIELDS}
    save_file(arrays, folder / "graphs.safetensors")
