from pathlib import Path

import torch

from benchmarks.launching import launcher, rank_environment
from tests import tiny
from tests.drafter import drafting


def launch_script(config, ranks, script, *words):
    """Run a script of this folder under a shipped accelerate config, on CPUs over loopback."""
    # With ACCELERATE_USE_CPU, accelerate would not shard; see on_cpus.py.
    environment = rank_environment() | {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": str(config == "ddp")}
    tiny.python(*launcher(config, ranks), Path(__file__).with_name(script), *words, env=environment)


def generations(model, rank):
    """With denoising and with a drafter. Odd ranks go on after the even ones have finished."""
    settings = {"input_ids": torch.tensor([[0, 5 + rank]]), "max_new_tokens": 1 + 2 * (rank % 2), "do_sample": False}
    drafted = model.generate(**settings, drafter=drafting.drafter(model))
    return [model.generate(**settings, denoising_steps=3).tolist(), drafted.tolist()]
