"""One call of FlashAttention for a whole packed row, however its tokens share their keys.

The kernel takes sequences that lie end to end. Where a sequence has more keys than queries, its
causal mask ends at the last key. So each run of queries is given a copy of the keys that it shares,
and then its own:

    queries:  p1 p2 |       a1 a2 |       b1
    keys:     p1 p2 | p1 p2 a1 a2 | p1 p2 b1

The copies live only during the call. This is an operator of our own so that a compiled block and a
rehearsal each see one operation, and so that no copy is kept for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from secot.models.attention import Layout

HEAD_SIZES = range(8, 257, 8)


class Run(NamedTuple):
    """Tokens that see each other causally, and the ranges in `shared` whole."""

    own: range
    shared: Sequence[range]

    @property
    def keys(self) -> int:
        return len(self.own) + sum(map(len, self.shared))


class Tables(NamedTuple):
    query_edges: Tensor
    key_edges: Tensor
    sources: Tensor
    """For each key that the kernel reads, its place in the row."""
    longest: Tensor
    """The most queries and keys in a run. It stays on the host."""


def tables_of(runs: Sequence[Run], send: Callable[[Tensor], Tensor]) -> Tables:
    queries, keys = [len(run.own) for run in runs], [run.keys for run in runs]
    parts = [np.arange(r.start, r.stop) for run in runs for r in (*run.shared, run.own)]
    edges = [np.cumsum([0, *counts], dtype=np.int32) for counts in (queries, keys)]
    sent = [send(torch.from_numpy(array)) for array in (*edges, np.concatenate(parts))]
    # For runs of one query, the kernel would take a path that is meant for decoding.
    longest = np.array([max(2, *queries), max(2, *keys)])
    return Tables(sent[0], sent[1], sent[2], torch.from_numpy(longest))


class FlashLayout(Layout):
    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = tables

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        rows = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
        output, _ = attend(*rows, *self.tables, scale or query.shape[3] ** -0.5)
        return output.transpose(0, 1)[None]


def _copies(tensor: Tensor, sources: Tensor) -> Tensor:
    return tensor if len(sources) == len(tensor) else tensor.index_select(0, sources)


def _sum_of_copies(gradient: Tensor, sources: Tensor, original: Tensor) -> Tensor:
    if len(sources) == len(original):
        return gradient.contiguous()
    total = original.new_zeros(original.shape, dtype=torch.float32)
    return total.index_add_(0, sources, gradient.float()).to(original.dtype)


@torch.library.custom_op("secot::attend", mutates_args=())
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_edges: Tensor,
    key_edges: Tensor,
    sources: Tensor,
    longest: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Tensors are [tokens, heads, head size]. It also returns the scores' log-sum-exp."""
    key, value = _copies(key, sources), _copies(value, sources)
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward.default(
        *(query, key, value, query_edges, key_edges, *longest.tolist()),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )
    return output.contiguous(), log_sums


@torch.library.custom_op("secot::attend_backward", mutates_args=())
def attend_backward(
    gradient: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_edges: Tensor,
    key_edges: Tensor,
    sources: Tensor,
    longest: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    no_dropout = query.new_empty(2, dtype=torch.uint64)
    of_query, of_key, of_value = torch.ops.aten._flash_attention_backward.default(
        *(gradient, query, _copies(key, sources), _copies(value, sources), output, log_sums),
        *(query_edges, key_edges, *longest.tolist()),
        dropout_p=0.0,
        is_causal=True,
        rng_state=no_dropout,
        unused=no_dropout,
        scale=scale,
    )
    of_key, of_value = (_sum_of_copies(copies, sources, key) for copies in (of_key, of_value))
    return of_query.contiguous(), of_key, of_value


@attend.register_fake
def _attend_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = query.shape
    return query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)


@attend_backward.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in inputs[3:6])


def backward_workspace(*inputs: Any) -> int:
    """The bytes that `attend_backward` holds only while it runs."""
    query, key, sources = inputs[3], inputs[4], inputs[8]
    # The kernel sums the queries' gradient in float32, and the keys' only after each query head.
    return 4 * query.numel() + len(sources) * (4 * query[0].numel() + 8 * key[0].numel())


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*output, *tensors)


def _gradients(ctx: Any, gradient: Tensor, _of_log_sums: Any) -> tuple[Tensor | None, ...]:
    return *attend_backward(gradient, *ctx.saved_tensors, ctx.scale), *[None] * 5


attend.register_autograd(_gradients, setup_context=_keep)
