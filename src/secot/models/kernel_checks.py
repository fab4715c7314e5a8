"""A device's kernels are tried on a small case before they are used, once in a process.

`flash.py` relies on where FlashAttention puts its causal mask, which torch does not promise, and
the head's kernel is built on the spot by Triton. Neither may give a wrong number in silence.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from secot.errors import one_line
from secot.models import flash, head

Pairs = Iterator[tuple[Tensor, Tensor]]
"""What the device found, and what it should have."""

_TOLERANCE = 0.02


def has_flash(device: Any) -> bool:
    is_recent = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return is_recent and passes(attention, device)


def has_head_kernel(device: Any) -> bool:
    return passes(output_head, device)


@cache
def passes(kernel: Callable[[Any], Pairs], device: Any) -> bool:
    try:
        errors = [(found.cpu() - right).norm() / right.norm() for found, right in kernel(device)]
        if all(error < _TOLERANCE for error in errors):
            return True
        fault = "its results are wrong"
    except Exception as error:  # Triton, a C compiler and CUDA each have errors of their own.
        fault = one_line(error)
    name = kernel.__name__.replace("_", " ")
    print(f"the fast {name} fails on {device} ({fault:.200}); a slower one serves", file=sys.stderr)
    return False


def attention(device: Any) -> Pairs:
    """A prompt and two branches, with four query heads to two key heads."""
    prompt = range(150)
    runs = [flash.Run(prompt, [])]
    runs += [flash.Run(own, [prompt]) for own in (range(150, 151), range(151, 300))]
    visible = torch.ones(300, 300, dtype=torch.bool).tril()
    visible[151:, 150] = False
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(300, heads, 64, generator=random).bfloat16() for heads in (4, 4, 2, 2)]

    gradient, *rows = (tensor.to(device) for tensor in inputs)
    tables = flash.tables_of(runs, lambda table: table.to(device))
    output, log_sums = flash.attend(*rows, *tables, 0.2)
    found = flash.attend_backward(gradient, output, log_sums, *rows, *tables, 0.2)

    # The same, spelt out: [key heads, queries to a key head, tokens, head size].
    g, q, k, v = (t.double().transpose(0, 1).unflatten(0, (2, -1)) for t in inputs)
    shares = (0.2 * q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1)
    of_shares = g @ v.mT
    of_scores = 0.2 * shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True))
    of_keys, of_values = (t.sum(1, keepdim=True) for t in (of_scores.mT @ q, shares.mT @ g))
    expected = shares @ v, of_scores @ k, of_keys, of_values
    for mine, right in zip((output, *found), expected, strict=True):
        yield mine, right.flatten(0, 1).transpose(0, 1)


def output_head(device: Any) -> Pairs:
    """Rows that take the kernel several rounds, and end in padding."""
    logits = 3 * torch.randn(8, 20_032, generator=torch.Generator().manual_seed(0)).bfloat16()
    targets, on_device = torch.arange(8) * 2_800, logits.to(device, copy=True)
    losses = head.logits_to_gradient(on_device, targets.to(device), 20_000)
    yield losses, head.logits_to_gradient(logits, targets, 20_000)
    yield on_device.float(), logits.float()
