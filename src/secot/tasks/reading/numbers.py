"""The one number that an answer states: `$1,000.00`, `9 * 2 = 18 eggs`, `He pays $64 for 16 cups.`

Units are ignored, but nothing that changes the value is: `18 thousand` is 18,000. A choice, a range
and arithmetic that is left undone state no number.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from itertools import pairwise

from secot.tasks.reading.final import AnswerForm, Mention, hedges
from secot.tasks.reading.text import BOLD, plain, sentences_of

MAX_CHARS = 2_000

_SCALES = {"dozen": 12, "hundred": 100, "k": 1000, "thousand": 1000}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_PARTS = {"half": Fraction(1, 2), "third": Fraction(1, 3), "quarter": Fraction(1, 4)}
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen"
_WORDS = {
    word: value
    for value, word in enumerate(f"{_SMALL} fifteen sixteen seventeen eighteen nineteen".split())
} | {
    word: 10 * value
    for value, word in enumerate("twenty thirty forty fifty sixty seventy eighty ninety".split(), 2)
}

_NUMBER = re.compile(
    r"(?<![\w.])(?<!step )(?P<sign>-|negative |^ {0,3}- )?(?:[$€£] ?){0,2}(?P<late_sign>-)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3}){1,9}(?![0-9])|[0-9]{1,30}(?![0-9]))"
    r"(?:\.[0-9]{1,30}|/[1-9][0-9]{0,30}|:00)?|\.[0-9]{1,30})"
    rf"(?: and (?:a|one)[ -](?P<part>{'|'.join(_PARTS)})\b)?"
    rf"(?: {{0,3}}(?P<scale>{'|'.join(_SCALES)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)
_NUMBER_WORD = re.compile(
    rf"(?ai)(?<!no )(?<!each )(?<!this )(?<!that )\b(?:{'|'.join(_WORDS)})"
    rf"(?:(?<=ty)[ -](?:{'|'.join(_SMALL.split()[1:10])}))?\b(?! of)"
)
_MEASURE = re.compile(
    r"(?i) {0,3}(%|(?:second|minute|min|hour|day|week|month|year|cent|dollar|inch|inche"
    r"|foot|feet|yard|mile|(?:kilo|centi|milli)?(?:meter|metre|gram|liter|litre)|[kcm]?m|kg"
    r"|ounce|pound|ton|cup|pint|quart|gallon|pair)(?=s?\b))"
)

_CHANGED_BEFORE = re.compile(
    r"(?i)(?:\b(?:not|never|(?<!left )over|under|"
    r"(?:more|less|fewer|greater) than|half(?: of)?|twice|root of|minus)"
    r"|(?:do|does|did|will|would)(?: not|n't) [a-z]+|(?:could|might) be"
    r"|n't(?: be)?|\bnot be|[<>\u2264\u2265\u2260\u221a\u00b1^]|\\[a-z]+|[a-z]\()[ {]*$"
)
_CHANGED_AFTER = re.compile(
    r"(?i)e[-+]?[0-9]|(?-i:[MB])\b|[\u00b2\u00b3\u00bc-\u00be+]| {0,3}(?:[\^\u03c0]|\\[a-z]"
    r"|(?:squared|cubed|halves|thirds|tenths|hundred|thousand|[mb]illion"
    r"|or (?:more|less|fewer|so)|is (?:not|wrong|incorrect))\b)"
)
_BOUND = re.compile(r"(?i)\b(?:at (?:least|most)|up to) *$")
_ASKS_FOR_A_BOUND = re.compile(
    r"(?i)\b(?:least|most|minimum|maximum|needs?|must|should|can|enough)\b"
)
_JOINED = re.compile(
    r"(?i)[^a-z]*|\s*x\s*|\s*(?:hours?|minutes?|dollars?|feet|foot|years?)\s*"
    r"|(?:\s*[a-z%]+)?[\s,]*\b(?:and|to|plus|minus|times|divided by)\s*"
)
_INCIDENTAL = re.compile(
    r"(?i)\b(?:for|in|after|over|on|at|with|from|during|within|per|every|each|all|the|his|her"
    r"|their|these|those|than|when|if|since|among)\s+$"
)


def number_mentions(text: str, question: str = "") -> list[Mention]:
    """The numbers of a plain text. Words count as numbers only where there are no digits."""
    if not re.search("[0-9]", text):
        text = _NUMBER_WORD.sub(lambda word: str(_spelled(word[0])).ljust(len(word[0])), text)
    mentions = []
    for match in _NUMBER.finditer(text):
        value = Fraction(match["digits"].replace(",", "").removesuffix(":00"))
        value += _PARTS.get((match["part"] or "").lower(), 0)
        scale = (match["scale"] or "").lower()
        # To "How many dozen?", the answer "7 dozen" is 7.
        if scale and not re.search(rf"(?i)\b(?:many|in|number of) {scale}s?\b", question):
            value *= _SCALES[scale]
        if match["sign"] or match["late_sign"]:
            value = -value
        measure = _MEASURE.match(text, match.end())
        unit = "dollar" if "$" in match[0] else measure[1].lower() if measure else ""
        mentions.append(Mention(value, *match.span(), unit))
    return mentions


def _spelled(words: str) -> int:
    return sum(_WORDS[word] for word in re.split("[ -]", words.lower()))


NUMBER = AnswerForm(number_mentions, reach=2)


def read_number(answer: str, question: str = "") -> Fraction | None:
    """The number that `answer` states. The question helps to tell it from numbers it repeats."""
    if re.fullmatch(r"-?[0-9]{1,30}", answer):
        return Fraction(answer)
    if len(answer) > MAX_CHARS:
        return None
    text = " ".join(plain(answer).splitlines())
    if hedges(text, number_mentions(text, question)):  # `18 or 19`
        return None
    if re.search(r"\bif\b.{0,200}\bbut\b.{0,60}\bif\b", text):  # `18 if ..., but 19 if ...`
        return None
    text = _result_of(_without_working(answer, question) or text)  # `9 * 2 = 18` is `18`.
    mentions = number_mentions(text, question)
    mentions = _prefer(mentions, lambda m: not re.match("-[a-z]", text[m.end : m.end + 2]))  # 5-day

    bold = _bold_value(answer, question)
    joined = {m for pair in pairwise(mentions) if _are_joined(text, *pair) for m in pair}
    if any(_leads(text, mention) or mention.value == bold for mention in joined):  # `17, **18**`
        return None
    mentions = _prefer(mentions, lambda m: m.value == bold)
    mentions = [m for m in mentions if m not in joined and not _is_changed(text, m, question)]
    return _the_one_stated(text, mentions, question)


def _bold_value(answer: str, question: str) -> Hashable:
    """None unless exactly one number is bold."""
    spans = [plain(span) for span in BOLD.findall(answer) if re.search("[0-9]", span)]
    values = {mention.value for span in spans for mention in number_mentions(span, question)}
    return values.pop() if len(values) == 1 else None


def _without_working(answer: str, question: str) -> str | None:
    """The sentence with the result, where the other sentences compute or repeat the question."""
    stating = [plain(s) for s in sentences_of(answer) if number_mentions(plain(s))]
    if len(stating) < 2:
        return None
    if not re.search("[A-Za-z=]", stating[0]) and all("=" in later for later in stating[1:]):
        return stating[0]
    repeats = _values(" ".join(stating[:-1])) <= _values(question) and re.search(
        "[a-z]", stating[0]
    )
    return stating[-1] if repeats or any("=" in sentence for sentence in stating) else None


def _values(text: str) -> set[Hashable]:
    spelled = {Fraction(_spelled(word)) for word in _NUMBER_WORD.findall(text)}
    return {mention.value for mention in number_mentions(text)} | spelled


def _result_of(text: str) -> str:
    """Without remarks in brackets, and without the arithmetic that leads to the result."""
    outside = re.sub(r"(?<![a-z])\((?![0-9,. ]+\))[^()]*\)", " ", text)
    if number_mentions(outside) and not re.search(r"[-+*/]\s*\(|\)\s*[-+*/]|[0-9]\(", text):
        text = outside
    sides = re.split(r"=>?|->|[\u2192\u21d2]", text)
    for side in (sides[-1], sides[0]):
        mentions = number_mentions(side)
        if mentions and not re.search(r"[0-9]\s*[-+*x]\s*\$?[0-9]", side):
            return side
    return text


def _are_joined(text: str, one: Mention, other: Mention) -> bool:
    """Whether two numbers are a list, a range, a sum or one amount, as in `2 hours 30 minutes`."""
    between = text[one.end : other.start]
    if one.value == other.value and not re.search(r"[-+*/x]|plus|times", between):
        return False
    same_noun = re.fullmatch(r"( [A-Za-z]+)[,;] ?", between)  # `18 eggs, 19 eggs`
    if same_noun and text.startswith(same_noun[1], other.end):
        return True
    return bool(_JOINED.fullmatch(" ".join(between.split())))


def _is_changed(text: str, mention: Mention, question: str) -> bool:
    """Whether the words around a number deny it, bound it or compute with it."""
    before = text[max(mention.start - 20, 0) : mention.start]
    if _BOUND.search(before) and not _ASKS_FOR_A_BOUND.search(question):
        return True
    return bool(_CHANGED_BEFORE.search(before) or _CHANGED_AFTER.match(text, mention.end))


def _the_one_stated(text: str, mentions: Sequence[Mention], question: str) -> Fraction | None:
    """Of several numbers, the one that leads, or else the one that is neither given nor aside."""

    def lead_in(mention: Mention) -> str:
        return text[max(mention.start - 20, 0) : mention.start]

    if len({mention.value for mention in mentions}) > 1:
        given = _values(question)
        mentions = _prefer(mentions, lambda m: _leads(text, m))
        mentions = _prefer(mentions, lambda m: m.value not in given)
        mentions = _prefer(mentions, lambda m: lead_in(m).rstrip().endswith("total of"))
        mentions = _prefer(mentions, lambda m: not _INCIDENTAL.search(lead_in(m)))
        mentions = _prefer(mentions, lambda m: not re.search(r"\bor\s+$", lead_in(m)))
        aside = re.search(r"(?i)\b(?:by|after|since|if|when|with) [^,]*, ", text)
        mentions = _prefer(
            mentions, lambda m: not (aside and aside.start() < m.start < aside.end())
        )
    values = {mention.value for mention in mentions}
    value = values.pop() if len(values) == 1 else None
    return value if isinstance(value, Fraction) else None


def _leads(text: str, mention: Mention) -> bool:
    return not re.search(r"\w", text[: mention.start])


def _prefer(mentions: Sequence[Mention], test: Callable[[Mention], bool]) -> list[Mention]:
    return [mention for mention in mentions if test(mention)] or list(mentions)
