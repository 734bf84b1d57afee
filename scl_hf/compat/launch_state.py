"""Accelerate and transformers keep a launch's sharding in process-wide state, and have no way to set it aside."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.integrations import deepspeed

SHARDING_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP")


@contextmanager
def without_sharding() -> Iterator[None]:
    """Within the block, models load whole and a new trainer uses DDP. Afterwards the old trainer works as before."""
    states = [
        (kind._shared_state, dict(kind._shared_state)) for kind in (AcceleratorState, GradientState, PartialState)
    ]
    variables = {name: os.environ.pop(name) for name in SHARDING_VARIABLES if name in os.environ}
    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config
        os.environ.update(variables)
        for state, before in states:
            state.clear()
            state.update(before)
