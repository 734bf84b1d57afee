"""`scl train` for one rank, which records what the rank ended with; or, given more words, `scl evaluate`."""

import os
import sys
from pathlib import Path

from safetensors.torch import save_file

from scl_hf.cli.main import main
from scl_hf.training.base import TaskTrainer

recipe, folder, *words = sys.argv[1:]
train = TaskTrainer.train


def recording_train(self, *args, **kwargs):
    result = train(self, *args, **kwargs)
    state = {name: weight.detach() for name, weight in self.model.named_parameters()}
    if hasattr(self, "tracker"):
        state |= self.tracker.state_dict() | {"selected": self.sampler.selected}
    Path(folder).mkdir(exist_ok=True)
    save_file({name: value.contiguous() for name, value in state.items()}, f"{folder}.{self.args.process_index}")
    return result


TaskTrainer.train = recording_train
if words:
    main(["evaluate", folder, *words])
else:
    main(["train", recipe, "--output_dir", folder, "--per_device_train_batch_size=4"])
sys.stdout.flush()
os._exit(0)  # as in rank.py
