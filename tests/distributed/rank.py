"""`scl train` for one rank. It also records what really ran."""

import json
import os
import sys
from pathlib import Path

from accelerate.utils import gather_object

import tests.distributed.on_cpus  # noqa: F401
from scl_hf import SCLTrainer
from scl_hf.cli.main import main
from tests.distributed.launching import generations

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
    sharded = facts["stage"] == 3 or self.is_fsdp_enabled
    if sharded and not self.args.bf16 and self.scl_model.backbone.config.model_type == "llama":
        facts["generations"] = gather_object([generations(self.model.eval(), self.args.process_index)])
    if self.is_world_process_zero():
        Path(self.args.output_dir, "facts.json").write_text(json.dumps(facts))
    return result


SCLTrainer.train = recording_train
main(sys.argv[1:])
# The engine keeps gloo's threads alive, and one that still frees a tensor while Python shuts down aborts the process.
sys.stdout.flush()
os._exit(0)
