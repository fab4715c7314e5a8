"""Decoding one batch, with speculation (Leviathan et al. 2023) that keeps every reply the same.

In a step, a row is fed its last token and some tokens proposed from its draft. The model chooses a
token at every place, a sample by the very draw that it would use there without a draft. Its
choices stand up to and with the first that differs from the proposal, and the rest are forgotten.

    fed:      c | d e f
    chosen:   d   e X g       the reply gains d e X

Replies that have written the same so far share a row, and part where their choices do.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secot.engines.proposals import Guess, Proposer
from secot.engines.row_cache import RowCache
from secot.engines.speculation import Speculation
from secot.engines.tokens import Reply, choose_tokens, places_at_once
from secot.models.architectures import logit_scale
from secot.models.codec import Ids

LEAST_ROOM = 128
"""Slots that a row's cache grows by, at least."""
_MOST_PADDING = 4
"""A GPU's attention pads all rows to the widest, so none gets over this many times the mean."""


@dataclass
class Row:
    replies: list[Reply]
    """Unfinished, and alike so far."""
    unfed: Ids
    """Their last tokens, which the cache does not hold yet."""
    proposer: Proposer | None
    guess: Guess = field(default_factory=Guess)
    """For the step under way. Its first tokens are proposed."""


class Batch:
    def __init__(
        self,
        model: Any,
        rows: list[Row],
        states: Sequence[Tensor],
        slots: int,
        speculation: Speculation,
    ) -> None:
        """`states` hold what comes before each row's unfed tokens. `slots` limits the cache."""
        self.model, self.rows, self._slots = model, rows, slots
        self._speculation = speculation
        replies = [reply for row in rows for reply in row.replies]
        self.cache = RowCache(states, len(replies), self._first_room(replies, states))

    def _first_room(self, replies: Sequence[Reply], states: Sequence[Tensor]) -> int:
        """Enough for the drafts if memory allows, since the cache is copied whenever it grows."""
        unfed = max(len(row.unfed) for row in self.rows)
        free = self._slots // len(replies) - max(state.shape[3] for state in states) - unfed
        drafted = min(free, max(len(reply.request.draft) for reply in replies) + LEAST_ROOM)
        return unfed + min(max(reply.tokens_left for reply in replies), max(drafted, LEAST_ROOM))

    def decode(self) -> None:
        """Extend each reply until it is finished, or has to wait because memory ran short."""
        while self.rows:
            if max(self.cache.lengths) == self.cache.slots:
                self._grow()
            self._speculation.begin_step(len(self.rows))
            proposals = self._propose()
            fed = [row.unfed + proposal for row, proposal in zip(self.rows, proposals, strict=True)]
            hidden = self.cache.step(self.model, fed)
            chosen = self._choose(hidden, proposals)
            # From the last row down, since the last takes the place of one that has finished.
            for number in reversed(range(len(proposals))):
                self._advance(number, proposals[number], chosen[number])

    def _grow(self) -> None:
        """Keep as many of the running replies as fit, with room to grow."""
        used = max(self.cache.lengths)
        room = max(LEAST_ROOM, used // 2)
        most = max(1, self._slots // (used + room))
        rows, states, kept = [], [], 0
        for number, row in enumerate(self.rows):
            row.replies = row.replies[: most - kept]
            if row.replies:
                kept += len(row.replies)
                rows.append(row)
                states.append(self.cache.state(number, self.cache.lengths[number]))
        self.rows, self.cache = rows, RowCache(states, kept, room)

    def _propose(self) -> list[Ids]:
        share = self._speculation.share
        proposals: list[Ids] = [()] * len(self.rows)
        for number, row in enumerate(self.rows):
            if row.proposer:
                room = self.cache.slots - self.cache.lengths[number] - len(row.unfed)
                wanted = max(reply.tokens_left for reply in row.replies) - 1
                most = min(share, room, wanted)
                # The model also chooses after the last token fed, which tests one more for free.
                row.guess = row.proposer.guess(most + 1)
                proposals[number] = self._speculation.worth_feeding(row.guess)[:most]
        if self.model.device.type == "cpu":
            return proposals
        most = _MOST_PADDING * sum(map(len, proposals)) // len(proposals)
        return [proposal[:most] for proposal in proposals]

    def _choose(self, hidden: Tensor, proposals: Sequence[Ids]) -> list[Any]:
        """For each row, [places, replies]: the token after its own last, and each proposed one."""
        counts = [len(proposal) + 1 for proposal in proposals]
        temperatures = np.zeros(sum(counts))
        draws = np.zeros((sum(counts), max(len(row.replies) for row in self.rows)))
        places: list[int] = []
        end = 0
        for row, proposal, count in zip(self.rows, proposals, counts, strict=True):
            end += len(row.unfed) + len(proposal)
            first = len(places)
            places += range(end - count, end)
            for column, reply in enumerate(row.replies):
                if reply.request.temperature:
                    own = reply.next_draws(count)
                    temperatures[first : first + count] = reply.request.temperature
                    draws[first : first + len(own), column] = own
        head, config = self.model.get_output_embeddings(), self.model.config
        step, scale = places_at_once(config.vocab_size), logit_scale(config)
        chosen = []
        for start in range(0, len(places), step):
            part = slice(start, start + step)
            logits = head(hidden[places[part]])
            logits = logits if scale == 1 else logits * scale
            chosen.append(choose_tokens(logits, temperatures[part], draws[part]))
        tokens = torch.cat(chosen).cpu().numpy()
        return [tokens[end - n : end] for n, end in zip(counts, np.cumsum(counts), strict=True)]

    def _advance(self, number: int, proposal: Ids, chosen: Any) -> None:
        """Give each reply of a row its tokens. Those that differ from the first get new rows."""
        row = self.rows[number]
        alike: dict[Ids, list[Reply]] = defaultdict(list)
        outcomes = []
        for column, reply in enumerate(row.replies):
            gained = reply.follow(chosen[:, column].tolist(), proposal)
            outcomes.append(gained)
            if not reply.finished:
                alike[gained].append(reply)
        self._speculation.note_row(row.guess, len(row.unfed), len(proposal), outcomes)

        before = self.cache.lengths[number] - len(proposal)
        if not alike:
            self.rows[number] = self.rows[-1]
            self.rows.pop()
            self.cache.drop(number)
        for order, (gained, replies) in enumerate(alike.items()):
            proposer = copy(row.proposer) if len(alike) > 1 else row.proposer
            if proposer:
                proposer.extend(gained)
            following, length = Row(replies, gained[-1:], proposer), before + len(gained) - 1
            if order == 0:
                self.rows[number], self.cache.lengths[number] = following, length
            else:
                self.rows.append(following)
                self.cache.add(self.cache.state(number, length))
