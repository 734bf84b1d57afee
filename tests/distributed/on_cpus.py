"""Importing this lets accelerate shard on CPUs."""

import os

import torch
from accelerate import DistributedType, PartialState
from peft.tuners.trainable_tokens import TrainableTokensLayer

from scl_hf.training import arguments
from scl_hf.training.sharding import gathered


def gathered_rows(weight, rows):
    with gathered(weight):
        return weight[rows].clone()


arguments.launch_device = lambda use_cpu: torch.device("cpu")
if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
if os.environ.get("ACCELERATE_USE_FSDP") == "true":
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda self: torch.distributed.barrier()
# PEFT gathers these rows on a CUDA device.
TrainableTokensLayer._collect_token_weights = lambda self, weight, rows, _: gathered_rows(weight, rows)
