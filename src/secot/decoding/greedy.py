"""Whole replies, greedy or sampled."""

from collections.abc import Sequence
from typing import NamedTuple

from secot.decoding.driver import Search
from secot.engines.base import Request
from secot.models.codec import Codec, Ids


class Answer(NamedTuple):
    text: str
    cut_off: bool
    tokens: int


def answer_of(codec: Codec, ids: Ids, before: str = "") -> Answer:
    return Answer(before + codec.decode(ids), not ids or ids[-1] not in codec.stop_ids, len(ids))


def sample(codec: Codec, requests: Sequence[Request]) -> Search[list[Answer]]:
    return [answer_of(codec, ids) for ids in (yield requests)]
