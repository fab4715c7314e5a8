"""Decoding and scoring for models that take packed rows: each prompt is computed once.

Decoding keeps its own cache of keys and values. Finished rows leave a batch as it goes, and rows
for which memory runs short wait for a later one.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from secot.engines.base import Query, Request, Scores
from secot.engines.batches import MAX_ROWS, PASS_TOKENS, batches
from secot.engines.tokens import Reply, next_tokens, places_at_once, read_logits
from secot.models.architectures import logit_scale
from secot.models.attention import Layout
from secot.models.codec import Ids
from secot.models.packing import Continuation, Family, Packing

_SHORT_PREFILL = 32
_LEAST_ROOM = 32
"""Slots that a row's cache grows by, at least."""


class _Recording(Packing):
    """A pass over prompts that keeps their keys and values."""

    def __init__(self, prompts: Sequence[Ids], device: Any) -> None:
        super().__init__([Family((*prompt, 0), []) for prompt in prompts], device)
        self.kept: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        self.kept.append(torch.cat([key, value]))
        return super().attend(layer, query, key, value, scale)


class _Rows(Layout):
    """The keys and values of a batch: [layers, 2, rows, heads, slots, head size]."""

    def __init__(self, prefixes: Sequence[Tensor], room: int) -> None:
        layers, _, heads, _, size = prefixes[0].shape
        lengths = torch.tensor([prefix.shape[3] for prefix in prefixes], device=prefixes[0].device)
        self.used = int(lengths.max())
        slots = self.used + room
        self.store = prefixes[0].new_empty(layers, 2, len(prefixes), heads, slots, size)
        for row, prefix in enumerate(prefixes):
            self.store[:, :, row, :, : prefix.shape[3]] = prefix
            self.store[:, :, row, :, prefix.shape[3] : self.used] = 0
        self.visible = torch.arange(self.used, device=lengths.device) < lengths[:, None]

    def keep(self, rows: Tensor, room: int) -> None:
        old = self.store[..., : self.used, :]
        layers, _, _, heads, _, size = old.shape
        self.store = old.new_empty(layers, 2, len(rows), heads, self.used + room, size)
        for new, row in enumerate(rows.tolist()):
            self.store[:, :, new, :, : self.used] = old[:, :, row]
        self.visible = self.visible[rows]

    @property
    def room(self) -> int:
        return self.store.shape[4] - self.used

    def step(self, model: Any, ids: Tensor, real: Tensor) -> Tensor:
        """Append tokens (`real` is false on padding), and return the logits after the last."""
        positions = self.visible.sum(1, keepdim=True) + real.cumsum(1) - 1
        self.visible = torch.cat([self.visible, real], 1)
        slots = torch.arange(self.visible.shape[1], device=ids.device)
        self.mask = (self.visible[:, None] & (slots <= slots[self.used :, None]))[:, None]
        logits = self.forward(model, ids, positions.clamp(min=0), logits_to_keep=1).logits
        self.used += ids.shape[1]
        return logits[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        keys, values = self.store[layer, :, :, :, : self.used + key.shape[2]]
        keys[:, :, self.used :], values[:, :, self.used :] = key, value
        # Heads that share their keys are laid end to end, so that no key is copied.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
        mask = self.mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(query.shape)


class PackedInference:
    def __init__(self, model: Any, slots: int) -> None:
        """`slots` is how many tokens' keys and values there is memory for."""
        self.model, self.device, self._slots = model, model.device, slots
        self._prefixes: OrderedDict[Ids, Tensor] = OrderedDict()
        self._prefix_tokens = 0

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        waiting = replies = [Reply(request) for request in requests]
        while waiting:
            for batch in self._schedule(waiting):
                self._decode(batch)
            waiting = [reply for reply in waiting if not reply.finished]
        return [reply.tokens for reply in replies]

    def _schedule(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Batches of like length, the longest first."""
        prefix = {reply: _split(reply)[0] for reply in replies}
        queue = sorted(replies, key=lambda reply: (len(prefix[reply]), prefix[reply]))
        while queue:
            batch = [queue.pop()]
            longest = len(prefix[batch[0]])
            while queue and len(batch) < min(MAX_ROWS, self._slots // (longest + 128)):
                # Every row pays for the longest, so a batch ends where the rows get much shorter.
                if len(batch) >= 16 and len(prefix[queue[-1]]) + 64 < longest * 0.7:
                    break
                batch.append(queue.pop())
            yield batch

    def _decode(self, rows: list[Reply]) -> None:
        """Extend each reply until it is finished, or has to wait because memory ran short."""
        cache, logits = self._prefill(rows)
        while True:
            chosen = next_tokens(logits, [None if row.finished else row for row in rows])
            running = [number for number, row in enumerate(rows) if not row.finished]
            if not running:
                return
            if not cache.room or len(running) <= 0.7 * len(rows):
                kept = self._compact(cache, running)
                rows, chosen = [rows[number] for number in kept], chosen[kept]
            # A finished row is padding from here on, so its position never passes the context.
            real = torch.tensor([[not row.finished] for row in rows], device=self.device)
            logits = cache.step(self.model, chosen[:, None], real)

    def _prefill(self, rows: Sequence[Reply]) -> tuple[_Rows, Tensor]:
        """A cache of all that the rows hold so far, and the logits of their next tokens."""
        prefixes, tails = zip(*map(_split, rows), strict=True)
        width = max(map(len, tails))
        padded = torch.tensor([(-1,) * (width - len(t)) + t for t in tails], device=self.device)
        longest = max(row.request.max_tokens for row in rows)
        cache = _Rows(self._prefix_states(prefixes), width + min(longest, _LEAST_ROOM))
        return cache, cache.step(self.model, padded.clamp(min=0), padded >= 0)

    def _compact(self, cache: _Rows, running: list[int]) -> list[int]:
        """Keep as many of the running rows as fit, with room to grow, and return those."""
        room = max(_LEAST_ROOM, cache.used // 2)
        kept = running[: max(1, self._slots // (cache.used + room))]
        cache.keep(torch.tensor(kept), room)
        return kept

    def _prefix_states(self, prefixes: Sequence[Ids]) -> list[Tensor]:
        fresh = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in self._prefixes]
        for group in batches(fresh, len, PASS_TOKENS):
            # An empty prefix is run as one token, for the sake of its shape.
            recording = _Recording([prefix or (0,) for prefix in group], self.device)
            recording.forward(self.model.base_model, recording.ids, recording.positions)
            states = torch.stack(recording.kept).split([s.length for s in recording.spans], 3)
            for prefix, state in zip(group, states, strict=True):
                self._prefixes[prefix] = state[..., : len(prefix), :].clone()
                self._prefix_tokens += len(prefix)
        for prefix in prefixes:
            self._prefixes.move_to_end(prefix)
        found = [self._prefixes[prefix] for prefix in prefixes]
        while self._prefix_tokens > self._slots // 2:
            self._prefix_tokens -= len(self._prefixes.popitem(last=False)[0])
        return found

    def score(self, queries: Sequence[Query]) -> dict[Query, Scores]:
        by_prompt: dict[Ids, list[Query]] = defaultdict(list)
        for query in queries:
            by_prompt[query.prompt].append(query)
        families = [
            part
            for alike in by_prompt.values()
            for part in batches(alike, lambda query: len(query.continuation), PASS_TOKENS)
        ]
        scores = {}
        for group in batches(families, _tokens_in, PASS_TOKENS):
            packing = Packing(
                [Family(f[0].prompt, [Continuation(q.continuation) for q in f]) for f in group],
                self.device,
            )
            flat = [query for family in group for query in family]
            lengths = [len(query.continuation) for query in flat]
            temperatures = torch.tensor(np.repeat([q.temperature for q in flat], lengths)).float()
            results = (part.split(lengths) for part in self._logprobs(packing, temperatures))
            for query, logprobs, best in zip(flat, *results, strict=True):
                scores[query] = Scores(logprobs.tolist(), best.tolist())
        return scores

    def _logprobs(self, packing: Packing, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """The head runs on a few places at a time, since all their logits would not fit."""
        hidden = packing.forward(self.model.base_model, packing.ids, packing.positions)[0][0]
        head, config = self.model.get_output_embeddings(), self.model.config
        divisors = (temperatures / logit_scale(config)).to(self.device)[:, None]
        step = places_at_once(config.vocab_size)
        return read_logits(
            (head(hidden[places]).float().div_(divisor), packing.targets[0, places])
            for places, divisor in zip(
                packing.places.split(step), divisors.split(step), strict=True
            )
        )


def _tokens_in(family: Sequence[Query]) -> int:
    return len(family[0].prompt) + sum(len(query.continuation) for query in family)


def _split(reply: Reply) -> tuple[Ids, Ids]:
    """What is computed once and remembered, and the few tokens that are fed row by row."""
    prompt = reply.request.prompt
    tokens = (*prompt, *reply.request.prefill, *reply.tokens)
    short = len(tokens) - len(prompt) <= _SHORT_PREFILL
    cut = len(prompt) - 1 if short else len(tokens) - 1
    return tokens[:cut], tokens[cut:]
