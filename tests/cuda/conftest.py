import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from accelerate.state import AcceleratorState

from scl_hf.core import noise
from scl_hf.drafter import copying
from scl_hf.training import arguments
from tests.cuda.fake import FakeCuda


class Devices:
    """Real GPUs or fake ones, for the length of a `with` block. What a test compares with is computed outside it."""

    def __init__(self, fake):
        self.fake = fake

    def __enter__(self):
        self.context = self.fake.active() if self.fake else nullcontext()
        self.context.__enter__()

    def __exit__(self, *error):
        self.context.__exit__(*error)

    def require(self, count):
        if not self.fake and torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs")

    @contextmanager
    def counting_waits(self):
        """Yields a function that lists the host's waits for a device so far."""
        if self.fake:
            start = len(self.fake.waits)
            yield lambda: self.fake.waits[start:]
            return
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield lambda: [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
            finally:
                torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def fake_cuda(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cuda:0")
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads would not see the fake devices
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    monkeypatch.setattr(arguments, "launch_device", lambda use_cpu: torch.device("cpu" if use_cpu else "cuda"))
    caches = (noise._table, copying.match_kinds)  # they hold a tensor for each device
    for cache in caches:
        cache.cache_clear()
    yield Devices(FakeCuda())
    for cache in caches:
        cache.cache_clear()
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def cuda(request):
    return Devices(None) if torch.cuda.is_available() else request.getfixturevalue("fake_cuda")
