"""The summed cross-entropy of an output head, with three matrix products and few logits at a time.

TRL's head gives each token's log-probability, so its backward pass must compute the logits again.
The gradient of a plain sum is known at once. Each chunk of logits is turned into it in place, and
is used before the next chunk is made.
"""

from typing import Any

import torch
from torch import Tensor

_LOGITS_AT_ONCE = 2**29
_ALIGNMENT = 64
"""Matrix products are far slower over a vocabulary that is not a multiple of this."""


@torch.library.custom_op("secot::logits_to_gradient", mutates_args=["logits"])
def logits_to_gradient(logits: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    """Return each row's loss, and leave its gradient in `logits`. Later columns are padding."""
    logprobs = logits[:, :vocabulary].float().log_softmax(-1)
    chosen = logprobs.gather(1, targets[:, None])
    logits[:, :vocabulary] = logprobs.exp().scatter_(1, targets[:, None], chosen.expm1())
    logits[:, vocabulary:] = 0
    return -chosen[:, 0]


@logits_to_gradient.register_kernel("cuda")
def _on_a_gpu(logits: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    from secot.models.head_kernel import rows_to_gradient

    losses = _losses_like(logits)
    rows, width = logits.shape
    rows_to_gradient[(rows,)](logits, targets, losses, vocabulary, width, 8192, num_warps=16)
    return losses


@logits_to_gradient.register_fake
def _losses_like(logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.float32)


class SummedLoss(torch.autograd.Function):
    """`hidden` is [targets, width], in the type to compute in. It allows one backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        vocabulary, width = weight.shape
        table = hidden.new_empty(vocabulary + -vocabulary % _ALIGNMENT, width)
        table[:vocabulary].copy_(weight)
        table[vocabulary:].zero_()
        of_hidden = torch.empty_like(hidden)
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        total = hidden.new_zeros((), dtype=torch.float32)
        step = max(_ALIGNMENT, _LOGITS_AT_ONCE // len(table) // 256 * 256)
        room = hidden.new_empty(min(step, len(hidden)), len(table))
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = torch.mm(hidden[rows], table.T, out=room[: len(hidden[rows])])
            total += logits_to_gradient(logits, targets[rows], vocabulary).sum()
            torch.mm(logits, table, out=of_hidden[rows])
            if of_weight is not None:
                of_weight += (logits.T @ hidden[rows])[:vocabulary]
        ctx.gradients = of_hidden, of_weight
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor | None, None]:
        of_hidden, of_weight = ctx.gradients
        del ctx.gradients
        # A scale that was rounded to 16 bits would tilt the body's gradient against the head's.
        return of_hidden.float() * scale, None if of_weight is None else of_weight.mul_(scale), None
