"""The moves that an answer lists: `up right`, `The path is: Up → Right.`, `1. Move up to (0, 1)`.

Any word that is neither a move nor a known filler makes the answer unreadable, so no move is ever
skipped in silence.
"""

import re

from secot.tasks.gridworld.world import MOVES
from secot.tasks.reading.final import HEDGE, AnswerForm, Mention
from secot.tasks.reading.text import plain

MAX_PROSE_CHARS = 20_000
"""A longer answer is read only as bare moves."""

_MOVE = rf"\b(?:{'|'.join(MOVES)})\b"
_INITIALS = {move[0]: move for move in MOVES}
_FILLERS = frozenset(
    "move moves go step first then next and finally again so thus therefore from to reach the "
    "goal".split()
)
_WORD = re.compile(r"[^\s,.;:!\"'*$()\[\]{}>\u2192\u21d2-]+")
_LEAD_IN = re.compile(r"(?s)^.*(?::|\b(?:is|are|be)\b)")
_ASIDE = re.compile(
    r"\( ?-?[0-9]+, ?-?[0-9]+ ?\)|\([0-9]+ (?:moves|steps)\)"
    r"|\bstep [0-9]+|(?<!\S)[0-9]+[.)](?=\s+[a-z])"
)
_REPEATED = re.compile(rf"({_MOVE}) \(?(?:[x*] ?([0-9]{{1,2}})\b|([0-9]{{1,2}}) times?|twice)")


def read_moves(answer: str) -> list[str]:
    """The moves, or none if the answer is anything but one list of them."""
    words = answer.lower().replace(",", " ").split()
    if all(word in MOVES for word in words):
        return words
    if len(answer) > MAX_PROSE_CHARS:
        return []
    text = _ASIDE.sub(" ", plain(answer).lower())
    text = _REPEATED.sub(lambda match: f"{match[1]} " * int(match[2] or match[3] or 2), text)
    if first := re.search(_MOVE, text):
        text = _LEAD_IN.sub("", text[: first.start()]) + text[first.start() :]
    words = [word for word in _WORD.findall(text) if word not in _FILLERS]
    if set(letters := "".join(words)) <= _INITIALS.keys():
        return [_INITIALS[letter] for letter in letters]
    return words if all(word in MOVES for word in words) else []


def move_mentions(text: str) -> list[Mention]:
    """Each list of moves in a plain text, where words such as "or" stand between the lists."""
    breaks = [place for hedge in HEDGE.finditer(text) for place in hedge.span()]
    places = [0, *breaks, len(text)]
    return [
        Mention(tuple(moves), start, end, size=min(len(moves), 2))
        for start, end in zip(places[::2], places[1::2], strict=True)
        if (moves := read_moves(text[start:end]))
    ]


PATH = AnswerForm(move_mentions, reach=3, is_list=True)
