"""One batch's loss and gradient on the GPU, beside those that the CPU gives in float32."""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM

from benchmarks.measuring import BF16, DEVICE
from benchmarks.speed.inputs import shape
from scl_hf import SCLForCausalLM
from scl_hf.lm.data import Collator
from scl_hf.text import table

LENGTHS, SHARED = (200, 90, 33, 150), 20
LIMITS = {"float32": 1e-3, "bf16": 0.05}


def run(options: argparse.Namespace) -> tuple[str, bool]:
    config = shape(options.models[0])
    config.num_hidden_layers = 2
    torch.manual_seed(0)
    model = SCLForCausalLM.from_backbone(AutoModelForCausalLM.from_config(config)).train()
    torch.nn.init.normal_(model.scl_head.down, std=0.01)
    texts = [[*range(1, 1 + SHARED), *torch.randint(config.vocab_size, (n,)).tolist()] for n in LENGTHS]
    batch = Collator(0)([{"input_ids": ids, "labels": [-100] * SHARED + ids[SHARED:]} for ids in texts])
    batch["noise_keys"] = torch.arange(len(texts))

    def step(device: torch.device, bf16: bool) -> tuple[float, dict[str, torch.Tensor]]:
        own = copy.deepcopy(model).to(device)
        with own.while_training():
            with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                loss = own(**{name: value.to(device) for name, value in batch.items()}, loss_only=True).loss
            loss.backward()
        return loss.item(), {name: weight.grad.cpu() for name, weight in own.named_parameters()}

    (expected_loss, expected), rows, passed = step(torch.device("cpu"), False), [], True
    for precision in list(LIMITS)[: 1 + BF16]:
        loss, gradients = step(DEVICE, precision == "bf16")
        errors = torch.stack([(gradients[name] - value).norm() / value.norm() for name, value in expected.items()])
        figures = abs(loss / expected_loss - 1), errors.max().item()
        passed &= all(figure <= LIMITS[precision] for figure in figures)
        rows.append([precision, *(f"{figure:.1e}" for figure in figures), LIMITS[precision]])
    text = f"Two layers of {options.models[0]}'s shape train on one batch. Errors are relative to the CPU in float32."
    return f"{text}\n\n{table(('precision', 'loss', 'gradient of the worst weight', 'limit'), rows)}", passed
