"""Decoding and scoring for models that take packed rows: each prompt is computed once.

This schedules the batches, `prefixes.py` remembers prompts, and `packed_decoding.py` decodes.
Finished rows leave a batch as it goes, and rows for which memory runs short wait for a later one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secot.engines.base import Query, Request, Scores, families, family_tokens
from secot.engines.batches import MAX_ROWS, PASS_TOKENS, batches
from secot.engines.extension import Extension, Piece
from secot.engines.packed_decoding import LEAST_ROOM, Batch, Row
from secot.engines.prefixes import MOST_AFTER_A_PAST, Prefixes
from secot.engines.proposals import Proposer
from secot.engines.speculation import Speculation
from secot.engines.tokens import Reply, places_at_once, read_logits
from secot.engines.watching import watching
from secot.models.architectures import logit_scale
from secot.models.codec import Ids
from secot.models.packing import Continuation, Family, Packing

_SHORT_PREFILL = 32
_BUNDLE_TOKENS = 160
"""Of branches that attend in one call after a remembered prompt."""

_Families = list[list[Query]]


class PackedInference:
    def __init__(self, model: Any, slots: int) -> None:
        """`slots` is how many tokens' keys and values there is memory for."""
        self.model, self.device, self._slots = model, model.device, slots
        self._prefixes = Prefixes(model, slots // 2)
        self.speculation = Speculation(on_cpu=self.device.type == "cpu")

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        waiting = replies = [Reply(request) for request in requests]
        with watching(self.model, replies):
            while waiting:
                for batch in self._schedule(waiting):
                    self._prefill(batch).decode()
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

    def _prefill(self, replies: Sequence[Reply]) -> Batch:
        """Replies that are alike so far, as the samples of one prompt are, start in one row."""
        alike: dict[tuple[Ids, Ids, float], list[Reply]] = defaultdict(list)
        for reply in replies:
            alike[*_split(reply), reply.request.temperature].append(reply)
        rows = [Row(group, unfed, _proposer(group[0])) for (_, unfed, _), group in alike.items()]
        before = self._prefixes.computed
        states = self._prefixes.states([prefix for prefix, _, _ in alike])
        self.speculation.note_needed(self._prefixes.computed - before)
        return Batch(self.model, rows, states, self._slots, self.speculation)

    def score(self, queries: Sequence[Query]) -> dict[Query, Scores]:
        """A prompt that shares nothing is packed with its queries, and is not remembered."""
        every = families(queries)
        kept = self._prefixes.worth_keeping(f[0].prompt[:-1] for f in every if _is_short(f))
        by_way: dict[Callable[[_Families], Tensor], _Families] = defaultdict(list)
        for family in every:
            remembered = _is_short(family) and family[0].prompt[:-1] in kept
            by_way[self._after_remembered if remembered else self._packed].append(family)
        scores: dict[Query, Scores] = {}
        for hidden_states, alike in by_way.items():
            for group in batches(alike, family_tokens, PASS_TOKENS):
                scores |= self._read([q for family in group for q in family], hidden_states(group))
        return scores

    def _packed(self, group: _Families) -> Tensor:
        """The hidden state before each token of each continuation."""
        packing = Packing(
            [Family(f[0].prompt, [Continuation(q.continuation) for q in f]) for f in group],
            self.device,
        )
        hidden = packing.forward(self.model.base_model, packing.ids, packing.positions)[0][0]
        return hidden[packing.places]

    def _after_remembered(self, group: _Families) -> Tensor:
        """The same, with only the last token of each prompt computed again.

        Queries that differ only in their last token, as those of a choice do, share a branch.
        """
        pieces, places, end = [], list[int](), 0
        states = self._prefixes.states([family[0].prompt[:-1] for family in group])
        for family, state in zip(group, states, strict=True):
            branches: dict[Ids, range] = {}
            for query in family:
                branch = query.prompt[-1:] + query.continuation[:-1]
                if branch not in branches:
                    branches[branch] = range(end, end + len(branch))
                    end += len(branch)
                places += branches[branch]
            pieces += [Piece(state, bundle) for bundle in batches(branches, len, _BUNDLE_TOKENS)]
        return Extension(pieces).run(self.model)[places]

    def _read(self, queries: Sequence[Query], hidden: Tensor) -> dict[Query, Scores]:
        """The head runs on a few places at a time, since all their logits would not fit."""
        head, config = self.model.get_output_embeddings(), self.model.config
        lengths = [len(query.continuation) for query in queries]
        temperatures = torch.tensor(np.repeat([q.temperature for q in queries], lengths)).float()
        divisors = (temperatures / logit_scale(config)).to(self.device)[:, None]
        targets = torch.tensor([t for q in queries for t in q.continuation], device=self.device)
        step = places_at_once(config.vocab_size)
        chunks = zip(*(each.split(step) for each in (hidden, divisors, targets)), strict=True)
        logprobs, best = read_logits((head(h).float().div_(d), t) for h, d, t in chunks)
        return {
            query: Scores(own.tolist(), own_best.tolist())
            for query, own, own_best in zip(
                queries, logprobs.split(lengths), best.split(lengths), strict=True
            )
        }


def _is_short(family: Sequence[Query]) -> bool:
    return all(len(query.continuation) <= MOST_AFTER_A_PAST for query in family)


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
