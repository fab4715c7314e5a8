"""The keys and values of the prefixes that an engine has met, so that none is computed twice.

A new prefix goes on from the known one that begins most like it. So the rules of a task are
computed once for all prompts, and a search that has gone one step deeper pays for that step.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secot.engines.batches import PASS_TOKENS, batches
from secot.engines.extension import Extension, Piece
from secot.models.codec import Ids
from secot.models.packing import Family, Packing

MOST_AFTER_A_PAST = 1024
"""Tokens. To attend after a past takes a mask, and a call for each piece."""
_LEAST_SHARED_ON_A_CPU, _LEAST_SHARED_ON_A_GPU = 32, 256
_LONG_ON_A_CPU = 256
"""Tokens. After so long a prompt, attention by tiles is faster than a packed row's."""


class _Recording(Packing):
    """A pass over prompts that keeps their keys and values."""

    def __init__(self, prompts: Sequence[Ids], device: Any) -> None:
        super().__init__([Family((*prompt, 0), []) for prompt in prompts], device)
        self.kept: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        self.kept.append(torch.cat([key, value]))
        return super().attend(layer, query, key, value, scale)


class _Source(NamedTuple):
    prefix: Ids
    shared: int


def _shared(one: Ids, other: Ids) -> int:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


class Prefixes:
    def __init__(self, model: Any, most_tokens: int) -> None:
        self._model, self._most_tokens = model, most_tokens
        on_cpu = model.device.type == "cpu"
        self._least_shared = _LEAST_SHARED_ON_A_CPU if on_cpu else _LEAST_SHARED_ON_A_GPU
        self._always_kept = _LONG_ON_A_CPU if on_cpu else math.inf
        self._states: OrderedDict[Ids, Tensor] = OrderedDict()
        self._sorted: list[Ids] = []
        self._held = 0
        self.computed = 0
        """Tokens that have gone through the model."""

    def worth_keeping(self, prefixes: Iterable[Ids]) -> set[Ids]:
        """Those that are known, that begin like a known one or like each other, or are long."""
        prefixes = {prefix for prefix in prefixes if len(prefix) >= self._least_shared}
        sources = self._sources(prefixes - self._states.keys())
        lent = {source.prefix for source in sources.values()}
        long = {prefix for prefix in prefixes if len(prefix) >= self._always_kept}
        return long | {p for p in prefixes if p in self._states or p in sources or p in lent}

    def states(self, prefixes: Sequence[Ids]) -> list[Tensor]:
        """Each is [layers, 2, heads, tokens, head size]. The least recently used are forgotten."""
        fresh = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in self._states]
        sources = self._sources(fresh)
        for group in batches((p for p in fresh if p not in sources), len, PASS_TOKENS):
            self._compute_whole(group)
        for group in batches(sources, lambda p: len(p) - sources[p].shared, PASS_TOKENS):
            self._compute_rest({prefix: sources[prefix] for prefix in group})
        for prefix in prefixes:
            self._states.move_to_end(prefix)
        found = [self._states[prefix] for prefix in prefixes]
        while self._held > self._most_tokens:
            oldest, _ = self._states.popitem(last=False)
            del self._sorted[bisect_left(self._sorted, oldest)]
            self._held -= len(oldest)
        return found

    def _sources(self, fresh: Iterable[Ids]) -> dict[Ids, _Source]:
        """Where each can go on from. A source is known, has no source, or comes earlier here.

        In sorted order, the prefix that begins most like another is one of its two neighbours.
        """
        sources: dict[Ids, _Source] = {}
        previous: Ids = ()
        for prefix in sorted(fresh):
            place = bisect_left(self._sorted, prefix)
            neighbours = [previous, *self._sorted[max(place - 1, 0) : place + 1]]
            best = max((_Source(n, _shared(n, prefix)) for n in neighbours), key=lambda s: s.shared)
            rest = len(prefix) - best.shared
            if best.shared >= self._least_shared and rest <= min(
                MOST_AFTER_A_PAST, 4 * best.shared
            ):
                sources[prefix] = best._replace(shared=min(best.shared, len(prefix) - 1))
            previous = prefix
        return sources

    def _compute_whole(self, prefixes: Sequence[Ids]) -> None:
        # An empty prefix is run as one token, for the sake of its shape.
        recording = _Recording([prefix or (0,) for prefix in prefixes], self._model.device)
        recording.forward(self._model.base_model, recording.ids, recording.positions)
        states = torch.stack(recording.kept).split([span.length for span in recording.spans], 3)
        for prefix, state in zip(prefixes, states, strict=True):
            self._keep(prefix, state[..., : len(prefix), :].clone(), len(prefix))

    def _compute_rest(self, sources: dict[Ids, _Source]) -> None:
        wholes: dict[Ids, Tensor] = {}
        pieces = []
        for prefix, (source, shared) in sources.items():
            past = (wholes if source in wholes else self._states)[source][..., :shared, :]
            wholes[prefix] = past.new_empty(*past.shape[:3], len(prefix), past.shape[4])
            pieces.append(Piece(past, [prefix[shared:]], wholes[prefix]))
        Extension(pieces).run(self._model)
        for prefix, whole in wholes.items():
            self._keep(prefix, whole, len(prefix) - sources[prefix].shared)

    def _keep(self, prefix: Ids, state: Tensor, computed: int) -> None:
        self._states[prefix] = state
        insort(self._sorted, prefix)
        self._held += len(prefix)
        self.computed += computed
