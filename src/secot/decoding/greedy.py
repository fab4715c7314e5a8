"""Whole replies: sampled, greedy, or greedy with a draft to save time.

One forward pass shows which token the model would choose at every place in a draft. The draft
stands as far as the model agrees, the model's own token stands where it first does not, and
ordinary decoding goes on from there. So the reply is the model's own, whatever the draft says.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from secot.decoding.driver import Search
from secot.engines.base import Query, Request
from secot.models.codec import Codec, Ids

_WORTHWHILE = 0.15


class Answer(NamedTuple):
    text: str
    cut_off: bool
    tokens: int


def answer_of(codec: Codec, ids: Ids, before: str = "") -> Answer:
    return Answer(before + codec.decode(ids), not ids or ids[-1] not in codec.stop_ids, len(ids))


def sample(codec: Codec, requests: Sequence[Request]) -> Search[list[Answer]]:
    return [answer_of(codec, ids) for ids in (yield requests)]


@dataclass
class DraftRecord:
    """How drafts have fared in this evaluation. They are given up when they do not pay."""

    checked: int = 0
    accepted: int = 0

    @property
    def pays(self) -> bool:
        return self.accepted >= _WORTHWHILE * self.checked


def check_draft(request: Request, draft: Ids, record: DraftRecord) -> Search[Ids]:
    """The start of the greedy reply: the draft, up to and with the model's first other token."""
    draft = draft[: request.max_tokens]
    [scores] = yield [Query(request.prompt, draft)]
    own = []
    for token, proposed in zip(scores.best, draft, strict=True):
        own.append(token)
        if token != proposed or token in request.stop:
            break
    record.checked += len(request.prompt) + len(draft)
    record.accepted += len(own)
    return tuple(own)


def finish(request: Request, begun: Ids) -> Search[Ids]:
    if begun and begun[-1] in request.stop:
        return begun
    [rest] = yield [request._replace(prefill=begun, max_tokens=request.max_tokens - len(begun))]
    return begun + rest
