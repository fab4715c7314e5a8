"""The lines of a written proof as the prover's steps, one claim to a step.

"2. Since cats are felines, Sam is a feline." is "Cats are felines." and "Sam is a feline."
"""

import re
from collections.abc import Sequence

from secot.tasks.prontoqa.logic import sentences, simple_sentences
from secot.tasks.reading.text import plain, sentences_of
from secot.tasks.reading.truth import truth_mentions

_LINK = re.compile(
    r"(?i)(?:(?:step [0-9]+:|so|therefore|thus|hence|then|since|because|and|this means|we know)"
    r",? (?:that )?){1,4}"
)
_NEW_CLAUSE = re.compile(r"(?:, and|,| and) (?=[\w' -]{1,80}? (?:is|are) )")
_NO_CLAIM = re.compile(r"(?i)^let's\b(?! (?:assume|suppose|say))|:\.$")


def proof_steps(lines: Sequence[str]) -> list[str]:
    """Every claim in order. Headings and the verdict claim nothing; all else must be proved."""
    steps = []
    for line in sentences_of("\n".join(lines)):
        for sentence in sentences(plain(line)):
            if _NO_CLAIM.search(sentence) or truth_mentions(sentence):
                continue
            for clause in _NEW_CLAUSE.split(_without_link(sentence)):
                claim = _without_link(clause).rstrip(". ")
                steps += simple_sentences(f"{claim[:1].upper()}{claim[1:]}.")
    return steps


def _without_link(text: str) -> str:
    link = _LINK.match(text)
    return text[link.end() :] if link else text
