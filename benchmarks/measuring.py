"""Clocks, memory, and the findings that end up in the table of targets."""

import multiprocessing
import platform
import re
import resource
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from scl_hf.text import table
from scl_hf.training.hardware import default_device, has_fast_bf16

DEVICE = default_device()
BF16 = has_fast_bf16(DEVICE)
SPAWN = multiprocessing.get_context("spawn")
# A process that is forked from one with the libraries starts seconds sooner, but could not use CUDA.
FORK = multiprocessing.get_context("forkserver") if DEVICE.type == "cpu" and platform.system() == "Linux" else SPAWN
FORK.set_forkserver_preload(["datasets", "deepspeed", "peft", "scl_hf.cli.main", "torch._inductor.compile_fx"])
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TQDM_DISABLE": "1",
}
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}  # a stock model on a GPU would fail for want of its kernels


class Target(NamedTuple):
    what: str
    measure: str
    least: float = -float("inf")
    most: float = float("inf")

    def row(self, values: Sequence[float]) -> tuple[str, ...]:
        bound = f"{self.least:g} or more" if self.least > 0 else f"{self.most:g} or less"
        measured = " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values))))
        met = sum(self.least <= value <= self.most for value in values)
        return self.what, self.measure, bound, measured, f"{met} of {len(values)}"


Finding = tuple[Target, float]


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{title}\n\n{table(header, rows)}", flush=True)


def hardware() -> str:
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    facts = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads"


def now() -> float:
    """The same clock in every process."""
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def seconds(action: Callable[[], object]) -> float:
    start = now()
    action()
    return now() - start


def in_turns(actions: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Each action's median time, after one run to warm up. Taking turns cancels a machine's changing speed."""
    times = [[seconds(action) for action in actions.values()] for _ in range(1 + repeats)]
    return dict(zip(actions, map(statistics.median, zip(*times[1:], strict=True)), strict=True))


def peak_mib() -> float:
    """Of this process alone: `getrusage` on Linux starts from the parent's peak."""
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    if platform.system() == "Linux":
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def matrix_rate() -> float:
    """FLOP a second in a product of large square matrices: the peak that this machine really reaches."""
    size = 1024 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if BF16 else torch.float32)
    product = torch.empty_like(matrix)
    return 2 * size**3 / in_turns({"": lambda: torch.mm(matrix, matrix, out=product)}, 30)[""]


def alone(function: Callable[..., Any], *arguments: Any, context: Any = SPAWN) -> Any:
    """Run in a new process, whose memory is its own."""
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()
