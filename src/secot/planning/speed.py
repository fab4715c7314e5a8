"""How long work takes on a GPU. These are formulas, with round numbers for an A100."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from secot.planning.shape import GIB, Shape

SHARE_OF_PEAK = 0.4
START_SECONDS = 120
"""To import the libraries, and to start a trainer or an engine."""
WORTH_COMPILING_SECONDS = 150
"""Of steps, by these formulas. Compiling takes about half a minute, and saves a third or more."""
DISK_BYTES_PER_SECOND = 0.5 * GIB
_MEMORY_BYTES_PER_SECOND = 1.4e12
_DECODE_OVERHEAD_SECONDS = 0.003
_PASS_OVERHEAD_SECONDS_PER_LAYER = 0.004
_MOST_SEQUENCES = 256


class Card(NamedTuple):
    gib: float = 80
    tflops: float = 312
    """Its peak in bfloat16."""

    def seconds(self, flops: float) -> float:
        return flops / (self.tflops * 1e12 * SHARE_OF_PEAK)


def forward_flops(shape: Shape, tokens: float, longest: float | None = None) -> float:
    """For `tokens` in all, in sequences of at most `longest`."""
    attention = 2 * shape.layers * shape.width * (longest or tokens)
    return tokens * (2 * shape.parameters + attention)


def pass_flops(config: Any, body: int, tokens: int, targets: int, pairs: int) -> int:
    """What a forward and a backward pass need, with nothing computed twice.

    `body` counts the parameters outside the embeddings. `pairs` are of a token and one it sees.
    """
    heads = config.num_attention_heads
    attention_width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    attention = 2 * config.num_hidden_layers * attention_width * pairs
    return 6 * (body * tokens + config.vocab_size * config.hidden_size * targets + attention)


def training_seconds(shape: Shape, card: Card, flops: float, micro_batches: int) -> float:
    """`flops` are one GPU's. A small model waits for Python, and not for the GPU."""
    least = micro_batches * shape.layers * _PASS_OVERHEAD_SECONDS_PER_LAYER
    return max(card.seconds(flops), least)


def generation_seconds(
    shape: Shape, card: Card, count: float, prompt: float, replies: Sequence[float], gpus: int = 1
) -> float:
    """For `count` replies from one engine on `gpus` GPUs. `replies` is a sample of their lengths.

    Each decoding step reads all weights and the cache of every running reply. The longest reply
    sets the least number of steps.
    """
    tokens = count * fmean(replies)
    cached = shape.cache_bytes * (prompt + fmean(n * n for n in replies) / (2 * fmean(replies)))
    room = max(0.85 * card.gib * GIB * gpus - 2 * shape.parameters, cached)
    at_once = min(_MOST_SEQUENCES, room / cached)
    steps = max(math.ceil(tokens / at_once), max(replies))
    read = steps * 2 * shape.parameters + tokens * cached
    prefill = card.seconds(count * forward_flops(shape, prompt))
    overhead = _DECODE_OVERHEAD_SECONDS * (1 + math.log2(gpus))  # Several GPUs also exchange sums.
    return (read / _MEMORY_BYTES_PER_SECOND + prefill) / gpus + steps * overhead


def engine_start_seconds(shape: Shape) -> float:
    return START_SECONDS + shape.stored_bytes * shape.parameters / DISK_BYTES_PER_SECOND
