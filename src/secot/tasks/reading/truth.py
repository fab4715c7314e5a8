"""The one truth value that an answer states: `**False**`, `So the statement is not true.`"""

import re

from secot.tasks.reading.final import AnswerForm, Mention
from secot.tasks.reading.text import plain

MAX_CHARS = 2_000

_TRUTH = re.compile(
    r"(?i)(?P<question>\btrue or false[\"']?[:?]"
    r"|\bif\b[^.:\n]{0,120}?\bwould be (?:true|false)\b"
    r"|\b(?:if|whether)\b[^.,:\n]{0,120}?\b(?:true|false)\b(?: or false)?)"
    r"|(?P<denial>(?:not|n't|\bnever)\s{1,4}(?:be\s{1,4})?)?\b(?P<word>true|false)\b"
)
_UNDECIDED = re.compile(
    r"(?i)\b(?:neither|unknown|uncertain|necessarily|undetermined|or not|not the case)\b"
    r"|(?:not|n't|unable to|impossible to) (?:be )?(?:determine|say|conclude)"
)


def truth_mentions(text: str) -> list[Mention]:
    """Each "true" and "false" of a plain text, but for those that only repeat the question."""
    return [
        Mention((match["word"].lower() == "true") != bool(match["denial"]), *match.span())
        for match in _TRUTH.finditer(text)
        if not match["question"] and not _grants_a_step(text, match)
    ]


def _grants_a_step(text: str, match: re.Match[str]) -> bool:
    """`It is true that Sam is a cat` is part of a proof. `So it is true that` ends one."""
    concludes = re.search(
        r"(?i)\b(?:so|therefore|thus|hence|answer)\b(?!.*\b(?:because|since)\b)",
        text[max(match.start() - 40, 0) : match.start()],
    )
    return match[0].lower() == "true" and text.startswith(" that", match.end()) and not concludes


TRUTH = AnswerForm(truth_mentions, reach=40)


def read_truth(answer: str) -> bool | None:
    if len(answer) > MAX_CHARS or _UNDECIDED.search(answer):
        return None
    values = {mention.value for mention in truth_mentions(plain(answer))}
    return bool(values.pop()) if len(values) == 1 else None
