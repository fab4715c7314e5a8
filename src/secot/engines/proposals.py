"""Which tokens to propose next from a draft, wherever the reply stands.

The end of the reply is looked up in the draft, and what follows it there is proposed. So a reply
that has left the draft finds it again a few tokens after the two agree, in any task and format.
A reply that repeats itself is its own draft. Where no end is found, the last guess goes on, as if
the model had only put one token in place of another. That keeps up with a trace's format.

    draft:     a b c d e f g h i j
    reply:     a b X d e f g
    proposed:                h i j

Tokens are held as the characters of a string, since Python searches strings fast.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from secot.models.codec import Ids

_START = chr(sys.maxunicode)
"""No token has this id. It stands before both texts, so that their beginnings match."""
_ENDINGS = (3, 4, 6, 8, 16, 32, 128)
"""Lengths of the reply's end to look for. Where a short one is missing, so are the rest."""


def _spelt(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))


@dataclass(frozen=True)
class Guess:
    tokens: Ids = ()
    matched: int = 0
    """Tokens before it that are known to agree with the reply's end."""


class Proposer:
    def __init__(self, draft: Ids, written: Ids) -> None:
        self._draft, self._reply = _START + _spelt(draft), _START + _spelt(written)
        self._expected = self._draft[len(self._reply) :]

    def extend(self, tokens: Ids) -> None:
        self._reply += _spelt(tokens)
        self._expected = self._expected[len(tokens) :]

    def guess(self, most: int) -> Guess:
        """A reply that has been its draft from the start counts as the longest match."""
        matched = 0
        for length in _ENDINGS:
            if not (following := self._after(self._reply[-length:])):
                break
            self._expected, matched = following, length
        return Guess(tuple(map(ord, self._expected[:most])), matched)

    def _after(self, ending: str) -> str:
        """What follows `ending` in the draft, at the nearest place, or else in the reply."""
        here = len(self._reply) - len(ending)
        last = len(self._draft) - 1  # Nothing follows a match at the very end.
        ahead = self._draft.find(ending, here, last)
        places = ahead, self._draft.rfind(ending, 0, min(len(self._reply), last))
        if found := [place for place in places if place >= 0]:
            source, start = self._draft, min(found, key=lambda place: abs(place - here))
        else:
            source, start = self._reply, self._reply.rfind(ending, 0, -1)
        end = start + len(ending)
        return source[end:] if start >= 0 else ""
