"""Which tokens to propose next from a draft, wherever the reply stands.

The end of the reply is looked up in the draft, and what follows it there is proposed. So a reply
that has left the draft finds it again a few tokens after the two agree, in any task and format.
A reply that repeats itself is its own draft.

    draft:     a b c d e f g h i j
    reply:     a b X d e f g
    proposed:                h i j

Tokens are held as the characters of a string, since Python searches strings fast.
"""

import sys
from collections.abc import Iterable

from secot.models.codec import Ids

_START = chr(sys.maxunicode)
"""No token has this id. It stands before both texts, so that their beginnings match."""
_ENDINGS = (128, 32, 16, 8, 4)
"""Lengths of the reply's end to look for."""


def _spelt(ids: Iterable[int]) -> str:
    return "".join(map(chr, ids))


class Proposer:
    def __init__(self, draft: Ids, written: Ids) -> None:
        self._draft, self._reply = _START + _spelt(draft), _START + _spelt(written)

    def extend(self, tokens: Iterable[int]) -> None:
        self._reply += _spelt(tokens)

    def propose(self, most: int) -> Ids:
        """A longer match is more likely to go on, so up to twice its length is proposed."""
        for length in _ENDINGS:
            if following := self._after(self._reply[-length:], min(most, 2 * length)):
                return tuple(map(ord, following))
        return ()

    def _after(self, ending: str, count: int) -> str:
        """What follows `ending` in the draft, at the nearest place, or else in the reply."""
        here = len(self._reply) - len(ending)
        places = self._draft.find(ending, here), self._draft.rfind(ending, 0, len(self._reply))
        if found := [place for place in places if place >= 0]:
            source, start = self._draft, min(found, key=lambda place: abs(place - here))
        else:
            source, start = self._reply, self._reply.rfind(ending, 0, -1)
        end = start + len(ending)
        return source[end : end + count] if start >= 0 else ""
