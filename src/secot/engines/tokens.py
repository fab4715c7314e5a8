"""From logits to tokens and to scores, for both paths of the transformers engine.

Each request draws from its own seed, so a sample does not depend on the batch that it ran in.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from secot.engines.base import Request
from secot.models.codec import Ids

_LOGITS_AT_ONCE = 2**22
_BLOCK = 256
"""Tokens. A running sum over a whole vocabulary would cost more than the head itself."""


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

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.tokens)

    def next_draws(self, count: int) -> Any:
        """Each place in the reply has its own draw, however it is reached."""
        return self._draws[len(self.tokens) : len(self.tokens) + count]

    def follow(self, chosen: Sequence[int], proposal: Ids) -> Ids:
        """Take the chosen tokens up to and with the first that departs from the proposal.

        Each was chosen after the proposed ones before it. Returns those that were taken.
        """
        before = len(self.tokens)
        for token, proposed in zip_longest(chosen, proposal):
            self.append(token)
            if self.finished or token != proposed:
                break
        return tuple(self.tokens[before:])

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.finished = token in self._stop or len(self.tokens) >= self.request.max_tokens
        if self.finished:
            vars(self).pop("_draws", None)  # They are as long as the budget.


def next_tokens(logits: Tensor, replies: Sequence[Reply | None]) -> Tensor:
    """Choose a token for each row of [rows, vocabulary], and add it to the row's reply, if any."""
    temperatures, draws = np.zeros(len(replies)), np.zeros((len(replies), 1))
    for row, reply in enumerate(replies):
        if reply and reply.request.temperature:
            temperatures[row], draws[row] = reply.request.temperature, reply.next_draws(1)
    chosen = choose_tokens(logits, temperatures, draws)[:, 0]
    for reply, token in zip(replies, chosen.tolist(), strict=True):
        if reply:
            reply.append(token)
    return chosen


def choose_tokens(logits: Tensor, temperatures: Any, draws: Any) -> Tensor:
    """A token for each uniform draw of [places, draws]. At temperature 0, it is the likeliest."""
    sampled = np.flatnonzero(temperatures)
    if len(sampled) == len(temperatures):
        return _sample(logits, temperatures, draws)
    chosen = logits.max(-1, keepdim=True).indices.repeat(1, draws.shape[1])
    if len(sampled):
        chosen[sampled] = _sample(logits[sampled], temperatures[sampled], draws[sampled])
    return chosen


def _sample(logits: Tensor, temperatures: Any, draws: Any) -> Tensor:
    """Invert each place's distribution: first find a draw's block of tokens, then its token."""
    divisors = logits.new_tensor(temperatures[:, None], dtype=torch.float32)
    chances = (logits / divisors).softmax(-1)
    if spare := -chances.shape[1] % _BLOCK:
        chances = pad(chances, (0, spare))
    blocks = chances.view(len(chances), -1, _BLOCK)
    shares = torch.from_numpy(draws).to(logits.device)
    block, shares = _invert(blocks.sum(-1), shares)  # Both are [places, draws].
    within = blocks[torch.arange(len(blocks), device=logits.device)[:, None], block]
    tokens = block * _BLOCK + _invert(within, shares[..., None])[0][..., 0]
    return tokens.clamp(max=logits.shape[1] - 1)  # Logits that are NaN would choose the padding.


def _invert(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each share of the total weight falls, and how far into that entry."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    # Rounding must not carry a share to the very end, where an entry may have no weight.
    targets = shares.clamp(0, 1 - 1e-12) * ends[..., -1:]
    entries = torch.searchsorted(ends, targets, right=True).clamp(max=ends.shape[-1] - 1)
    return entries, 1 - (ends.gather(-1, entries) - targets) / weights.gather(-1, entries)


def places_at_once(vocabulary: int) -> int:
    return max(16, _LOGITS_AT_ONCE // vocabulary)


def read_logits(chunks: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """From chunks of logits and their targets: each target's log-probability, and the likeliest."""
    logprobs, best = [], []
    for logits, targets in chunks:
        best.append(logits.max(-1).indices)
        logprobs.append(logits.log_softmax(-1).gather(1, targets[:, None]))
    return torch.cat(logprobs)[:, 0].cpu(), torch.cat(best).cpu()
