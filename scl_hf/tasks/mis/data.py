"""Labelled graphs, generated or read from a folder, and kept on disk."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm.auto import tqdm

from scl_hf.data.cache import kept
from scl_hf.data.hashing import hash_bytes, hash_file, hash_values
from scl_hf.data.named_splits import NamedSplits, SplitOptions
from scl_hf.data.options import option
from scl_hf.data.record import without_outputs
from scl_hf.data.split_names import SPLIT_FOLDER, SPLITS, split_of
from scl_hf.errors import InputError
from scl_hf.tasks.mis.batch import Example, as_example
from scl_hf.tasks.mis.generators import GENERATORS
from scl_hf.tasks.mis.graph import Graph
from scl_hf.tasks.mis.readers import read_graph
from scl_hf.tasks.mis.solvers import kamis

FORMAT_VERSION = 1  # raise it when the generators, the labels or the layout change
CHUNK = 50  # graphs in one entry of the cache, so that a stopped run keeps its labels
COUNTS = {"train": 2000, "validation": 100, "test": 500}


@dataclass(kw_only=True)
class GraphOptions(SplitOptions):
    dataset_name: str = option("rb", "rb, er, or a folder of graph files, or of train/, validation/ and test/.")
    train_graphs: int | None = option(None, "How many to train on. Unset: 2,000, or all of the folder's.")
    validation_graphs: int | None = option(None, "Unset: 100, or all of the folder's.")
    test_graphs: int | None = option(None, "Unset: 500, or all of the folder's.")
    label_seconds: float = option(0.02, "KaMIS's time for a training graph.")
    reference_seconds: float = option(0.2, "KaMIS's time for a validation or test graph.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*(f"{split}_graphs" for split in SPLITS), "label_seconds", "reference_seconds"):
            if (value := getattr(self, name)) is not None and not 0 < value < np.inf:
                raise InputError(f"{name} must be above 0, not {value}.")


@dataclass
class LabelledGraphs:
    """Labelled when they are first read. Each source is what fixes a graph, and the function that makes it."""

    sources: list[tuple[object, partial[Graph]]]
    seconds: float = 0

    def __len__(self) -> int:
        return len(self.sources)

    def subset(self, indices: np.ndarray) -> "LabelledGraphs":
        return replace(self, sources=[self.sources[index] for index in indices])

    def hashes(self) -> np.ndarray:
        """Of the graphs themselves, so that a copy in another format is one too."""
        graphs = (make() for _, make in self.sources)
        return np.array([hash_bytes([graph.degrees, graph.neighbours]) for graph in graphs])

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

    def generated(family: str, split: str) -> LabelledGraphs:
        seeds = [(SPLITS.index(split), n) for n in range(getattr(options, f"{split}_graphs") or COUNTS[split])]
        return LabelledGraphs([((family, seed), partial(_generate, family, seed)) for seed in seeds])

    def opener(name: str, config: str | None) -> dict[str, Callable[[], LabelledGraphs]]:
        if name.lower() in GENERATORS:
            return {split: partial(generated, name.lower(), split) for split in SPLITS}
        return {split: partial(_read_folder, folder) for split, folder in _split_folders(Path(name).expanduser())}

    most = min(filter(None, [getattr(options, f"{split}_graphs", None), limit]), default=None)
    graphs = NamedSplits(options, opener).load(split, most)
    for _, make in graphs.sources:  # a bad file is found before the solver spends its time
        if make.func is read_graph:
            make()
    return replace(graphs, seconds=options.label_seconds if split == "train" else options.reference_seconds)


def _generate(family: str, seed: tuple[int, int]) -> Graph:
    return GENERATORS[family](np.random.default_rng(seed))


def _split_folders(root: Path) -> list[tuple[str, Path]]:
    """A folder with no splits in it is for training."""
    folders = [path for path in sorted(root.glob("[!.]*")) if path.is_dir()]
    splits = []
    for path in folders:
        is_training = SPLIT_FOLDER.fullmatch(path.name) and split_of(path.name) == "train"
        splits.append(("train" if is_training and root / "train" not in folders else path.name, path))
    if len(training := [path.name for name, path in splits if name == "train"]) > 1:
        raise InputError(f"{root} has several folders for training: {', '.join(training)}. Join them in train/.")
    return splits if training or any(split_of(name) != "train" for name, _ in splits) else [("train", root)]


def _read_folder(folder: Path) -> LabelledGraphs:
    paths = sorted(without_outputs(folder, filter(Path.is_file, folder.glob("[!.]*"))))
    if not paths:
        raise InputError(
            f"dataset_name: there are no graph files in {folder}. "
            "Give rb, er, or a folder with graphs in it, or in its train/, validation/ and test/."
        )
    return LabelledGraphs([((path.suffixes, hash_file(str(path))), partial(read_graph, path)) for path in paths])


_FIELDS = ("degrees", "neighbours", "labels")


def _label(makers: tuple[Callable[[], Graph], ...], seconds: float, folder: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    for index, make in enumerate(makers):
        graph = make()
        example = as_example(graph, kamis(graph, seconds))
        arrays |= {f"{name}.{index}": example[name].astype(np.min_scalar_type(len(graph))) for name in _FIELDS}
    save_file(arrays, folder / "graphs.safetensors")
