"""The one truth value that an answer states: `**False**`, `So the statement is not true.`"""

import re

from secot.tasks.reading.final import AnswerForm, Mention
from secot.tasks.reading.text import plain

MAX_CHARS = 2_000

_TRUTH = re.compile(
    r"(?i)(?P<question>\btrue or false[\"']?[:?]"
    r"|\b(?:if|whether)\b[^.,:\n]{0,120}?\b(?:true|false)\b(?: or false)?)"
    r"|(?P<denial>(?:\bnot|n't|\bnever) (?:be )?)?\b(?P<word>true|false)\b"
)
_UNDECIDED = re.compile(r"(?i)\b(?:neither|unknown|uncertain|necessarily|determined?|or not)\b")


def truth_mentions(text: str) -> list[Mention]:
    """Each "true" and "false" of a plain text, but for those that only repeat the question."""
    return [
        Mention((match["word"].lower() == "true") != bool(match["denial"]), *match.span())
        for match in _TRUTH.finditer(text)
        if not match["question"]
    ]


TRUTH = AnswerForm(truth_mentions, reach=40)


def read_truth(answer: str) -> bool | None:
    if len(answer) > MAX_CHARS or _UNDECIDED.search(answer):
        return None
    values = {mention.value for mention in truth_mentions(plain(answer))}
    return bool(values.pop()) if len(values) == 1 else None
