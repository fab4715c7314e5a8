r"""The one expression that an answer states: `24 = [10-4] \times (13-9).` is `(10-4)*(13-9)`.

Powers, roots and factorials stay in the expression, so that the checker refuses them.
"""

import re

from secot.tasks.reading.final import AnswerForm, Mention, hedges
from secot.tasks.reading.text import plain

MAX_CHARS = 2_000

_BRACKETS = str.maketrans("[]{}$&", "()()  ")
_OPERATOR_WORDS = {"x": "*", "times": "*", "multiplied by": "*", "divided by": "/"}
_OPERATOR_WORDS |= {"plus": "+", "minus": "-"}
_OPERATOR_WORD = re.compile(rf"(?ai)(?<=[0-9) ])(?:{'|'.join(_OPERATOR_WORDS)})(?= {{0,3}}[0-9(])")
_UNWRITTEN_PRODUCT = re.compile(r"(?<=[0-9)])(?=\()|(?<=\))(?=[0-9])")
_NOT_ARITHMETIC = re.compile(
    r"(?i)\b(?:squared|cubed|sqrt|root|factorial)\b|\u2260"
    r"|(?:\bnot|n't) (?:equal |make )?(?:to )?24"
)
_EQUATION = re.compile(
    r"(?:\\?[a-z]{1,9}(?=\()|[-+*/()0-9=^!%|\u221a\u00b2\u00b3 \t]|\.(?=[0-9]))+", re.IGNORECASE
)


def expression_mentions(text: str) -> list[Mention]:
    """Of each equation in a plain text, the first side that has the most numbers."""
    text = _OPERATOR_WORD.sub(
        lambda word: _OPERATOR_WORDS[word[0].lower()].ljust(len(word[0])), text.translate(_BRACKETS)
    )
    mentions = []
    for equation in _EQUATION.finditer(text):
        side = max(equation[0].split("="), key=_count_numbers)
        expression = " ".join(side.lstrip(" \t*").rstrip(" \t*(").split())
        if _count_numbers(expression) > 1 and re.search(r"[-+*/^(]", expression):
            spelling = re.sub(r" ?([-+*/()]) ?", r"\1", expression)
            spelling = _UNWRITTEN_PRODUCT.sub("*", spelling)
            mentions.append(Mention(spelling, *equation.span(), size=_count_numbers(expression)))
    return mentions


def _count_numbers(text: str) -> int:
    return len(re.findall(r"[0-9.]+", text))


EXPRESSION = AnswerForm(expression_mentions, reach=12)


def read_expression(answer: str) -> str:
    """The longest expression in `answer`; the others are its steps. Raises `ValueError`."""
    if len(answer) > MAX_CHARS:
        raise ValueError(f"the answer is over {MAX_CHARS:,} characters")
    # An expression may run over a line break, beside an operator.
    text = re.sub(r"(?<=[-+*/(])\s*\n|\n\s*(?=[+/)]|[-*][^=\n]*(?:\n|$))", " ", plain(answer))
    if _NOT_ARITHMETIC.search(text):
        raise ValueError("the answer denies its expression, or uses a power or a root")
    mentions = expression_mentions(text)
    if not mentions:
        raise ValueError("the answer holds no expression")
    most = max(mention.size for mention in mentions)
    longest = {str(mention.value) for mention in mentions if mention.size == most}
    if len(longest) > 1 or hedges(text, mentions):
        raise ValueError("the answer is not one expression")
    return longest.pop()
