"""The Hub's kernels, with a stand-in for their download."""

from unittest.mock import patch

import pytest
import torch
from kernels import LayerRepository
from kernels._internals.layer import layer
from torch import nn
from transformers import AutoModelForCausalLM

from scl_hf import SCLForCausalLM
from scl_hf.lm.inference import load_for_inference


class Norm(nn.Module):
    def forward(self, hidden_states):
        self.kernel_calls = getattr(self, "kernel_calls", 0) + 1
        return type(self).forward(self, hidden_states)


class InferenceSilu(nn.Module):
    has_backward = False

    def forward(self, input):
        self.kernel_calls = getattr(self, "kernel_calls", 0) + 1
        return nn.functional.silu(input).detach()


def online(repository):
    if kernel := {"LigerRMSNorm": Norm, "Silu": InferenceSilu}.get(repository.layer_name):
        return kernel
    raise FileNotFoundError


def offline(repository):
    raise ValueError("Version 2 is not available in the local cache and Hugging Face Hub is in offline mode.")


@pytest.fixture
def gpu(fake_cuda, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS")
    with patch.dict(layer._CACHED_LAYER, clear=True), fake_cuda:
        yield


def loaded(folder, where):
    if where == "on the GPU":  # as under ZeRO-3 and QLoRA
        return SCLForCausalLM.from_backbone(folder, device_map={"": 0})
    stock = AutoModelForCausalLM.from_pretrained(folder)
    return SCLForCausalLM.from_backbone(folder if where == "on the CPU" else stock).to("cuda")


def kernels_used(model):
    norm, activation = model.model.layers[0].input_layernorm, model.model.layers[0].mlp.act_fn
    norm.kernel_calls = activation.kernel_calls = 0
    model(input_ids=torch.arange(3, device="cuda")[None])
    return norm.kernel_calls, activation.kernel_calls


@pytest.mark.parametrize("where", ["on the GPU", "on the CPU", "by the user"])
def test_training_gets_the_kernels_that_have_a_gradient_and_evaluation_all(gpu, backbone_folder, where):
    with patch.object(LayerRepository, "load", online):
        model = loaded(backbone_folder, where)
        assert kernels_used(model.train()) == (1, 0)
        assert kernels_used(model.eval()) == (1, 1)


@pytest.mark.parametrize("where", ["on the GPU", "on the CPU", "by the user"])
def test_offline_a_model_asks_once_and_trains_with_our_own_norms(gpu, backbone_folder, where, caplog):
    with patch.object(LayerRepository, "load", offline):
        model = loaded(backbone_folder, where)
        with model.while_training():
            assert kernels_used(model.train()) == kernels_used(model.eval()) == (0, 0)
            assert "forward" in vars(model.model.layers[0].input_layernorm)
    assert caplog.text.count("Going on without the Hub's kernels: Version 2") == 1


def test_offline_the_commands_open_a_model_but_kernels_that_were_asked_for_are_not_dropped(gpu, scl_folder):
    with patch.object(LayerRepository, "load", offline):
        model, _ = load_for_inference(scl_folder, "float32", torch.device("cuda"))
        assert kernels_used(model) == (0, 0)
        with pytest.raises(ValueError, match="offline"):
            SCLForCausalLM.from_pretrained(scl_folder, device_map={"": 0}, use_kernels=True)
