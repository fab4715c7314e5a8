"""Muon for the layers' matrices and AdamW for the rest, as the one optimizer that a trainer takes.

torch's own Muon orthogonalises in bfloat16, one matrix at a time. On a CPU without bfloat16
instructions that takes longer than the rest of a tiny model's step.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)


class Muon(torch.optim.AdamW):
    """AdamW, except in parameter groups that say `muon=True`."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            if group.get("muon"):
                self._step_matrices(group)
        super().step()

    def _step_matrices(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
            state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            by_shape[matrix.shape].append((matrix, matrix.grad.lerp(state["momentum"], _MOMENTUM)))
            matrix.grad = None  # So AdamW passes it over.
        for (rows, columns), pairs in by_shape.items():
            updates = _orthogonal(torch.stack([update for _, update in pairs]))
            for (matrix, _), update in zip(pairs, updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)


def _orthogonal(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps push every singular value towards 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def muon_optimizer(model: Any, muon_rate: float, args: Any) -> Muon:
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = {name for name, p in trained.items() if p.ndim == 2 and ".layers." in name}
    groups = [
        {"params": [p for name, p in trained.items() if name not in matrices], "weight_decay": 0},
        {
            "params": [p for name, p in trained.items() if name in matrices],
            "muon": True,
            "lr": muon_rate,
            "weight_decay": args.weight_decay,
        },
    ]
    betas = (args.adam_beta1, args.adam_beta2)
    return Muon(groups, lr=args.learning_rate, betas=betas, eps=args.adam_epsilon, fused=True)
