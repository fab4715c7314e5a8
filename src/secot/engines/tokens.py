"""From logits to tokens and to scores, for both paths of the transformers engine.

Each request draws from its own seed, so a sample does not depend on the batch that it ran in.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secot.engines.base import Request

_LOGITS_AT_ONCE = 2**22


@lru_cache(maxsize=16)
def _as_set(stop: tuple[int, ...]) -> frozenset[int]:
    """Many requests share their stop tokens, of which there can be thousands."""
    return frozenset(stop)


class Reply:
    """A request, and what has been written for it so far."""

    def __init__(self, request: Request) -> None:
        self.request, self._stop = request, _as_set(request.stop)
        self.tokens: list[int] = []
        self.finished = False

    @cached_property
    def _draws(self) -> Any:
        return np.random.default_rng(self.request.seed).random(self.request.max_tokens)

    def next_draw(self) -> float:
        return self._draws[len(self.tokens)]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.finished = token in self._stop or len(self.tokens) >= self.request.max_tokens
        if self.finished:
            vars(self).pop("_draws", None)  # They are as long as the budget.


def next_tokens(logits: Tensor, replies: Sequence[Reply | None]) -> Tensor:
    """Choose a token for each row of [rows, vocabulary], and add it to the row's reply, if any."""
    chosen = logits.argmax(-1)
    sampled = {row: r for row, r in enumerate(replies) if r and r.request.temperature}
    if sampled:
        rows = list(sampled)
        picks = [(reply.request.temperature, reply.next_draw()) for reply in sampled.values()]
        chosen[rows] = _sample(logits[rows], logits.new_tensor(picks, dtype=torch.float64))
    for reply, token in zip(replies, chosen.tolist(), strict=True):
        if reply:
            reply.append(token)
    return chosen


def _sample(logits: Tensor, picks: Tensor) -> Tensor:
    """Invert each row's distribution. `picks` holds its temperature and a uniform draw."""
    cumulative = (logits.float() / picks[:, :1].float()).softmax(-1).cumsum(-1, dtype=torch.float64)
    found = torch.searchsorted(cumulative, picks[:, 1:] * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=logits.shape[1] - 1)


def places_at_once(vocabulary: int) -> int:
    return max(16, _LOGITS_AT_ONCE // vocabulary)


def read_logits(chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """From chunks of logits and their targets: each target's log-probability, and the likeliest."""
    logprobs, best = [], []
    for logits, targets in chunks:
        best.append(logits.max(-1).indices)
        logprobs.append(logits.log_softmax(-1).gather(1, targets[:, None]))
    return torch.cat(logprobs)[:, 0].cpu(), torch.cat(best).cpu()
