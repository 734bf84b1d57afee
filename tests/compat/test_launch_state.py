import os

from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers.integrations import deepspeed, is_deepspeed_zero3_enabled

from scl_hf.compat.launch_state import without_sharding


class Zero3:
    def is_zero3(self):
        return True


def test_sharding_is_set_aside_and_comes_back(monkeypatch):
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, config = Accelerator(cpu=True, gradient_accumulation_steps=3), Zero3()
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", lambda: config)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with without_sharding():
        assert not is_deepspeed_zero3_enabled()
        AcceleratorState._reset_state(reset_partial_state=True)
        assert Accelerator(cpu=True, mixed_precision="bf16").gradient_accumulation_steps == 1
    assert is_deepspeed_zero3_enabled()
    assert os.environ["ACCELERATE_USE_DEEPSPEED"] == "true"
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("no", 3)
