"""Decoding and scoring for any causal model, through its own `generate` and `forward`.

Nothing is ever padded, since a mask does not hide padding from every architecture. Rows of unequal
length decode together all the same: the batch starts at the shortest prompt, and a longer one is
fed the rest of its own tokens while the others already write.

    row 1:  p1 p2 | a1 a2 a3
    row 2:  q1 q2 | q3 q4 b1
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig

from secot.engines.base import Query, Request, Scores
from secot.engines.batches import MAX_ROWS, PASS_TOKENS, batches
from secot.engines.tokens import Reply, next_tokens, places_at_once, read_logits
from secot.engines.watching import watching
from secot.models.architectures import decodes_in_batches
from secot.models.batching import last_logits
from secot.models.codec import Ids

_PREFILL_TOKENS = 32_768
_MOST_FED = 256
"""Tokens of a prompt that may be fed one at a time, for the sake of sharing a batch."""


class _Steering:
    """The two hooks through which we, and not `generate`, choose each token and the end."""

    def __init__(self, rows: Sequence[Reply]) -> None:
        self.rows, self.given = rows, [_given(row) for row in rows]

    def choose(self, ids: Tensor, logits: Tensor) -> Tensor:
        place = ids.shape[1]
        fed = {row: given[place] for row, given in enumerate(self.given) if place < len(given)}
        writing = [None if n in fed or row.finished else row for n, row in enumerate(self.rows)]
        chosen = next_tokens(logits, writing)
        chosen[list(fed)] = chosen.new_tensor(list(fed.values()))
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen[:, None], 0)

    def is_done(self, ids: Tensor, scores: Any, **_: Any) -> Tensor:
        done = all(row.finished for row in self.rows)
        return torch.full((len(ids),), done, device=ids.device)


class StockInference:
    def __init__(self, model: Any, slots: int) -> None:
        """`slots` is how many tokens' keys and values there is memory for."""
        self.model, self.device, self._slots = model, model.device, slots
        self._most_rows = MAX_ROWS if decodes_in_batches(model.config) else 1

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        replies = [Reply(request) for request in requests]
        with watching(self.model, replies):
            for batch in self._schedule(replies):
                self._decode(batch)
        return [reply.tokens for reply in replies]

    def _schedule(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Batches of like length, each with memory for its rows' whole budgets."""
        batch: list[Reply] = []
        for reply in sorted(replies, key=lambda reply: len(_given(reply))):
            if batch and not self._can_join(reply, batch):
                yield batch
                batch = []
            batch.append(reply)
        yield batch

    def _can_join(self, reply: Reply, batch: Sequence[Reply]) -> bool:
        shortest, rows = len(_given(batch[0])), len(batch) + 1
        return (
            len(_given(reply)) - shortest <= min(_MOST_FED, reply.request.max_tokens)
            and rows <= min(self._most_rows, _PREFILL_TOKENS // shortest)
            and rows * max(map(_end, [*batch, reply])) <= self._slots
        )

    def _decode(self, rows: Sequence[Reply]) -> None:
        steering, shortest = _Steering(rows), len(_given(rows[0]))
        ids = torch.tensor([given[:shortest] for given in steering.given], device=self.device)
        # `generate` takes whatever is left unsaid from the checkpoint's generation config.
        with patch.object(self.model, "generation_config", GenerationConfig()):
            self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(map(_end, rows)) - shortest,
                logits_processor=[steering.choose],
                stopping_criteria=[steering.is_done],
                use_cache=True,
                synced_gpus=False,
            )

    def score(self, queries: Sequence[Query]) -> dict[Query, Scores]:
        # Queries that differ only in their last token, as those of a choice do, share a row.
        by_row: dict[Ids, list[Query]] = defaultdict(list)
        for query in queries:
            by_row[query.prompt + query.continuation[:-1]].append(query)
        scores: dict[Query, Scores] = {}
        for _, of_one_length in groupby(sorted(by_row, key=len), key=len):
            for rows in batches(of_one_length, len, PASS_TOKENS):
                kept = max(len(query.continuation) for row in rows for query in by_row[row])
                ids = torch.tensor(rows, device=self.device)
                output = self.model(ids, use_cache=False, **last_logits(self.model, kept))
                for row, logits in zip(rows, output.logits, strict=True):
                    scores |= {query: _read(query, logits) for query in by_row[row]}
        return scores


def _given(reply: Reply) -> Ids:
    return reply.request.prompt + reply.request.prefill


def _end(reply: Reply) -> int:
    request = reply.request
    return len(request.prompt) + len(request.prefill) + request.max_tokens


def _read(query: Query, logits: Tensor) -> Scores:
    """`logits` is [places, vocabulary], and ends where the continuation does."""
    targets = torch.tensor(query.continuation, device=logits.device)
    step = places_at_once(logits.shape[1])
    chunks = zip(logits[-len(targets) :].split(step), targets.split(step), strict=True)
    logprobs, best = read_logits((part.float() / query.temperature, ids) for part, ids in chunks)
    return Scores(logprobs.tolist(), best.tolist())
