"""Decoding and scoring for models that take packed rows: each prompt is computed once.

This schedules the batches and remembers their prompts, and `packed_decoding.py` decodes each.
Finished rows leave a batch as it goes, and rows for which memory runs short wait for a later one.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secot.engines.base import DraftRecord, Query, Request, Scores, families, family_tokens
from secot.engines.batches import MAX_ROWS, PASS_TOKENS, batches
from secot.engines.packed_decoding import LEAST_ROOM, Allowance, Batch, Row
from secot.engines.proposals import Proposer
from secot.engines.tokens import Reply, places_at_once, read_logits
from secot.engines.watching import watching
from secot.models.architectures import logit_scale
from secot.models.codec import Ids
from secot.models.packing import Continuation, Family, Packing

_SHORT_PREFILL = 32


class _Recording(Packing):
    """A pass over prompts that keeps their keys and values."""

    def __init__(self, prompts: Sequence[Ids], device: Any) -> None:
        super().__init__([Family((*prompt, 0), []) for prompt in prompts], device)
        self.kept: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        self.kept.append(torch.cat([key, value]))
        return super().attend(layer, query, key, value, scale)


class PackedInference:
    def __init__(self, model: Any, slots: int) -> None:
        """`slots` is how many tokens' keys and values there is memory for."""
        self.model, self.device, self._slots = model, model.device, slots
        self._prefixes: OrderedDict[Ids, Tensor] = OrderedDict()
        self._prefix_tokens = 0
        self.record = DraftRecord()

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        waiting = replies = [Reply(request) for request in requests]
        allowance = Allowance()
        with watching(self.model, replies):
            while waiting:
                for batch in self._schedule(waiting):
                    self._prefill(batch, allowance).decode()
                waiting = [reply for reply in waiting if not reply.finished]
        return [reply.tokens for reply in replies]

    def _schedule(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Batches of like length, the longest first."""
        prefix = {reply: _split(reply)[0] for reply in replies}
        queue = sorted(replies, key=lambda reply: (len(prefix[reply]), prefix[reply]))
        while queue:
            batch = [queue.pop()]
            longest = len(prefix[batch[0]])
            while queue and len(batch) < min(MAX_ROWS, self._slots // (longest + LEAST_ROOM)):
                # Every row pays for the longest, so a batch ends where the rows get much shorter.
                if len(batch) >= 16 and len(prefix[queue[-1]]) + 64 < longest * 0.7:
                    break
                batch.append(queue.pop())
            yield batch

    def _prefill(self, replies: Sequence[Reply], allowance: Allowance) -> Batch:
        """Replies that are alike so far, as the samples of one prompt are, start in one row."""
        alike: dict[tuple[Ids, Ids, float], list[Reply]] = defaultdict(list)
        for reply in replies:
            alike[*_split(reply), reply.request.temperature].append(reply)
        rows = [Row(group, unfed, _proposer(group[0])) for (_, unfed, _), group in alike.items()]
        states = self._prefix_states([prefix for prefix, _, _ in alike], allowance)
        return Batch(self.model, rows, states, self._slots, allowance, self.record)

    def _prefix_states(self, prefixes: Sequence[Ids], allowance: Allowance) -> list[Tensor]:
        fresh = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in self._prefixes]
        allowance.needed += sum(map(len, fresh))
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
        scores = {}
        for group in batches(families(queries), family_tokens, PASS_TOKENS):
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


def _proposer(reply: Reply) -> Proposer | None:
    request = reply.request
    return Proposer(request.draft, (*request.prefill, *reply.tokens)) if request.draft else None


def _split(reply: Reply) -> tuple[Ids, Ids]:
    """What is computed once and remembered, and the few tokens that are fed row by row."""
    prompt = reply.request.prompt
    tokens = (*prompt, *reply.request.prefill, *reply.tokens)
    short = len(tokens) - len(prompt) <= _SHORT_PREFILL
    cut = len(prompt) - 1 if short else len(tokens) - 1
    return tokens[:cut], tokens[cut:]
