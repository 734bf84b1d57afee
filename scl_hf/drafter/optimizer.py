"""Muon, with which a drafter learns from a few hundred steps."""

from typing import Any

import torch
from torch import Tensor, nn

from scl_hf.training.hardware import has_fast_bf16


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum for the linear layers, and Adam for the rest.

    PyTorch's Muon takes matrices only and always computes in bf16, which many CPUs emulate.
    """

    def __init__(self, model: nn.Module, lr: float, weight_decay: float = 0.0) -> None:
        matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
        rest = [weight for weight in model.parameters() if all(weight is not matrix for matrix in matrices)]
        groups = [{"params": matrices, "weight_decay": weight_decay}, {"params": rest, "orthogonal": False}]
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0, "orthogonal": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, grad = self.state[weight], weight.grad
                momentum = state.setdefault("momentum", torch.zeros_like(grad)).lerp_(grad, 0.1)
                if group["orthogonal"]:
                    update = orthogonalize(grad.lerp(momentum, 0.9)) * (
                        0.2 * max(grad.shape) ** 0.5
                    )  # as large as Adam's
                else:
                    step = state["step"] = state.get("step", 0) + 1
                    square = state.setdefault("square", torch.zeros_like(grad)).lerp_(grad.square(), 0.01)
                    update = momentum / (1 - 0.9**step) / ((square / (1 - 0.99**step)).sqrt() + 1e-8)
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1 by Newton-Schulz iterations."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / (matrix.norm() + 1e-12)
    x = x.bfloat16() if has_fast_bf16(x.device) else x
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.T if tall else x).to(matrix.dtype)
