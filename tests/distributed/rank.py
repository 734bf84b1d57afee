"""`scl train` for one rank, with what accelerate needs to shard on CPUs. It also records what really ran."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from peft.tuners.trainable_tokens import TrainableTokensLayer

from scl_hf import SCLTrainer
from scl_hf.cli.main import main
from scl_hf.training import arguments
from scl_hf.training.sharding import gathered


def gathered_rows(weight, rows):
    with gathered(weight):
        return weight[rows].clone()


arguments.launch_device = lambda use_cpu: torch.device("cpu")
if not torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
if not torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_FSDP") == "true":
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))
    PartialState.wait_for_everyone = lambda self: torch.distributed.barrier()
# PEFT gathers these rows on a CUDA device.
TrainableTokensLayer._collect_token_weights = lambda self, weight, rows, _: gathered_rows(weight, rows)

train = SCLTrainer.train


def recording_train(self, *args, **kwargs):
    loaded = sum(weight.numel() for weight in self.scl_model.model.layers.parameters() if weight.requires_grad)
    if self.is_deepspeed_enabled:  # weights as small as these would otherwise never be released
        zero = self.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    result = train(self, *args, **kwargs)
    engine = self.model_wrapped
    facts = {
        "wrapper": type(engine).__name__,
        "ranks": self.args.world_size,
        "stage": engine.zero_optimization_stage() if self.is_deepspeed_enabled else None,
        "loaded_whole": loaded > 0,
        "released": not any(weight.numel() for weight in self.scl_model.parameters()),
        "dealt": self._dealer is not None,
    }
    if self.is_world_process_zero():
        Path(self.args.output_dir, "facts.json").write_text(json.dumps(facts))
    return result


SCLTrainer.train = recording_train
main(sys.argv[1:])
# The engine keeps gloo's threads alive, and one that still frees a tensor while Python shuts down aborts the process.
sys.stdout.flush()
os._exit(0)
