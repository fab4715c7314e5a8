r"""Where a reply gives its final answer. Evaluation and reward both read replies this way.

Only what follows the thinking counts, and the first of these that is there decides:

1. the last `<answer>` block;
2. the last other mark: `\boxed{18}`, `#### 18`, `Final answer: 18`, `The answer is 18`;
3. the closing sentence: `So she makes $18.`

The reader never sees the right answer, so it cannot look for it. It returns text, which the task's
checker then reads strictly. Where a mark has a rival beside it, as in `\boxed{18} or 19`, both are
returned, and the checker refuses them.
"""

import re
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from secot.tasks.reading.text import plain, sentences_of

MAX_MARKS = 20
"""Only this many of a reply's last marks are tried."""
MAX_PASSAGE_CHARS = 10_000
"""How far an answer outside a block may reach from its mark, or from the end of the reply."""
_CONTEXT_CHARS = 200

HEDGE = re.compile(
    r"(?i)\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|but actually"
    r"|(?:could|might) (?:also )?be)\b"
)
_DOUBT = re.compile(
    r"(?i)\b(?:wait|wrong|incorrect|mistake|cannot|can't|unable|impossible|unknown|no solution"
    r"|not (?:possible|sure|right|correct|enough)|(?:do|does)(?: not|n't) (?:know|work))\b"
)
_SECOND_THOUGHT = re.compile(
    r"(?i)(?:^|[.!\n])[ *]{0,9}(?:(?P<regret>wait|correction|oops)|actually|alternatively|no[,.])"
    r"|\bmade (?:a mistake|an error)"
)
_CONFIRMED = re.compile(r"(?i)\b(?:yes|correct|checks out|confirm\w*|(?:is|'s) right)\b")
_AFTERWORD = re.compile(
    r"(?i)\b(?:hope (?:this|that|it)|let me know|feel free|would you like)\b"
    r"|^\W{0,3}(?:check|verification):"
)
_OTHERS_ANSWER = re.compile(r"(?i)\bto (?:say|think|assume) (?:that )?$")
_TRACE_MARKER = re.compile(r"\[SEP[1-4]\]")
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</s>|<eos>|<end_of_turn>")
_NEXT_QUESTION = re.compile(r"\n[ *#\[]{0,6}(?:Q|Question|Problem|Input|Human|User)[*\]]{0,2}:")
_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox) ?\{)"
    r"|(?P<hashes>(?<!#)####(?!#))"
    r"|(?P<phrase>\b(?:the|my|our|final|correct) answer(?: to [^.\n]{1,80}?)?\*{0,2} "
    r"(?:is|(?:would|should|must|will) be)\b[*:]{0,5}"
    r"|<answer>(?=\s{0,9}+[^\n<]++\Z))"
    r"|(?P<label>(?:\bfinal[ _])?\banswer[*\"]{0,2} ?[:=]\*{0,2}|\bfinal_answer:"
    r"|^[#* ]{0,9}(?:final )?answer[* \r]{0,4}$)",
    re.IGNORECASE | re.MULTILINE,
)
_AFTER_A_BOX = re.compile(
    r"[$\\) ]{0,5}(hundred|thousand|[mb]illion|[/*^+] ?[0-9]+|- ?[0-9]+(?! ?[a-z]))"
)
_HEADING = re.compile(r"[ *]{0,4}(?:[0-9]{1,2}[.):] |[^\W\d]{1,30}[ :])[^\n]{0,200}\n\s{0,9}\S")


class Mention(NamedTuple):
    """A value that a text names, and its place there."""

    value: Hashable
    start: int
    end: int
    unit: str = ""
    """A unit that can be converted into another, such as minutes."""
    size: int = 1
    """Among unmarked values the largest wins: a whole expression, and not one of its steps."""


class AnswerForm(NamedTuple):
    """What the reader must know of a task to find an answer outside an `<answer>` block."""

    mentions: Callable[[str], Sequence[Mention]]
    """The values in a plain text."""
    reach: int
    """How many sentences from the end an unmarked answer may stand."""
    is_list: bool = False
    """Whether an answer may be written as a list, with one item to a line."""


class _Marked(NamedTuple):
    text: str
    start: int
    end: int


def final_answer(reply: str, form: AnswerForm | None) -> str | None:
    """The text of the answer. Without a form, only an `<answer>` block counts."""
    if reply.rfind("<think>") > reply.rfind("</think>"):
        return None
    said = reply.rpartition("</think>")[2]
    said = said.replace("<answer> and </answer>", "the tags")  # The prompt's words, repeated.
    if form is None or _TRACE_MARKER.search(reply):
        # The steps of a search are full of values, and none of them is the answer.
        block = _last_block(said)
        if block is None:
            return None
        return _with_rivals(said, block, form) if form else block.text

    said = SPECIAL_TOKEN.sub("\n", said).strip()
    # A model that does not stop makes up another question, and answers that too.
    own_turn = _NEXT_QUESTION.split(said, maxsplit=1)[0].rstrip()
    for text in dict.fromkeys((own_turn, said)):
        if marked := _last_block(text) or _last_mark(text, form):
            return _after_second_thoughts(text, marked, form)
    if "answer>" in said:
        return None  # A block that is garbled is not prose.
    endings = (text[-MAX_PASSAGE_CHARS:] for text in dict.fromkeys((own_turn, said)))
    return next(filter(None, (_closing(_sentences(text, form), form) for text in endings)), None)


def hedges(text: str, mentions: Sequence[Mention]) -> bool:
    """Whether `text` offers a choice. "120 minutes, or 2 hours" only says one thing twice."""
    return any(
        one.value != other.value
        and HEDGE.search(text, one.end, other.start)
        and not (one.unit and other.unit and one.unit != other.unit)
        for one, other in pairwise(mentions)
    )


def _after_second_thoughts(text: str, marked: _Marked, form: AnswerForm) -> str | None:
    """In `The answer is 18. Wait, it is 19.` it is 19. After `Alternatively, 19` there is none."""
    passage = text[marked.start : marked.start + MAX_PASSAGE_CHARS]
    if not (thought := _SECOND_THOUGHT.search(passage, 1)):
        return _with_rivals(text, marked, form)
    rest, own = passage[thought.start() :], form.mentions(plain(marked.text))
    sentences, size = _sentences(rest, form), max((mention.size for mention in own), default=1)
    later = [m for sentence in sentences for m in form.mentions(plain(sentence)) if m.size >= size]
    if later and later[-1].value not in {mention.value for mention in own}:
        return None if HEDGE.search(rest) else _closing(sentences, form)
    is_withdrawn = not later and thought["regret"] and not _CONFIRMED.search(rest)
    return None if is_withdrawn else _with_rivals(text, marked, form)


def _last_block(text: str) -> _Marked | None:
    start = text.rfind("<answer>", 0, max(text.rfind("</answer>"), 0))
    if start < 0:
        return None
    end = text.index("</answer>", start)
    return _Marked(text[start + len("<answer>") : end].strip(), start, end + len("</answer>"))


def _last_mark(text: str, form: AnswerForm) -> _Marked | None:
    """The last mark that is followed by a value, or by an admission that there is none."""
    until = len(text)
    for mark in reversed(deque(_MARK.finditer(text), MAX_MARKS)):
        if _OTHERS_ANSWER.search(text[max(mark.start() - 20, 0) : mark.start()]):
            continue
        # What follows a later mark has been tried already.
        found = _boxed(text, mark) if mark["box"] else _labelled(text, mark, until, form)
        if found and (form.mentions(plain(found.text)) or _DOUBT.search(found.text)):
            return found
        until = until if mark["box"] or mark["hashes"] else mark.end()
    last_line = text.rpartition("\n")[2]
    if last_line.startswith("A:") and len(sentences_of(last_line[:MAX_PASSAGE_CHARS])) == 1:
        return _Marked(last_line[2:].strip(), len(text) - len(last_line), len(text))
    return None


def _boxed(text: str, mark: re.Match[str]) -> _Marked | None:
    depth = 1
    for brace in re.finditer(r"[{}]", text[mark.end() : mark.end() + MAX_PASSAGE_CHARS]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            end = mark.end() + brace.end()
            content = text[mark.end() : end - 1]
            # A sign, a denial, a scale or more arithmetic beside a box is part of its value.
            lead = re.search(
                r"(?:-|\bnot )(?=[$\\(]{0,3}$)", text[max(mark.start() - 8, 0) : mark.start()]
            )
            tail = _AFTER_A_BOX.match(text, end)
            value = f"{lead[0] if lead else ''}{content}{f' {tail[1]}' if tail else ''}"
            return _Marked(value, mark.start(), end)
    return None


def _labelled(text: str, mark: re.Match[str], until: int, form: AnswerForm) -> _Marked | None:
    """What a label introduces: a short value, or else the conclusion of its paragraph."""
    passage = text[mark.end() : min(until, mark.end() + MAX_PASSAGE_CHARS)]
    opens_line = mark.start() == 0 or text[mark.start() - 1] == "\n"
    if mark["hashes"] and opens_line and _HEADING.match(passage):
        return None
    # The colon keeps the sign of "#### - 18" from being taken for a bullet.
    sentences = [s.removeprefix(":").strip() for s in _sentences(f":{passage}", form)]
    while len(sentences) > 1 and sentences[0].rstrip("*").endswith(":"):
        del sentences[0]
    if not sentences:
        return None
    answer = sentences[0]
    if mark["label"] and not _is_bare(plain(answer), form):
        if mark.start() <= 2 and "final" not in mark[0].lower():
            return None  # "Answer:" at the very start introduces the working.
        paragraph = re.split(r"\n[ \r]{0,9}\n", passage.strip(), maxsplit=1)[0]
        answer = _closing(_sentences(paragraph, form), form) or answer
    return _Marked(answer, mark.start(), len(text))


def _is_bare(text: str, form: AnswerForm) -> bool:
    """Whether a text is one value, with at most a word or two beside it."""
    mentions = form.mentions(text)
    if len(mentions) != 1:
        return False
    return len(re.findall(r"\w+", f"{text[: mentions[0].start]} {text[mentions[0].end :]}")) <= 2


def _with_rivals(text: str, marked: _Marked, form: AnswerForm) -> str:
    """The marked answer, with any other value that its sentence offers in its place."""
    before = text[max(marked.start - _CONTEXT_CHARS, 0) : marked.start]
    after = text[marked.end : marked.end + _CONTEXT_CHARS]
    if text.startswith("\\", marked.start):
        # A row of boxes is a choice even without an "or".
        before = re.sub(r"(\\boxed\{[^{}]*\})(?:[ ,;$/]|\\[()]|and)*$", r"\1 or ", before)
    if not HEDGE.search(before) and not HEDGE.search(after):
        return marked.text

    # The underscore stands for the answer, so that the nearest sentences are its own.
    before = plain(sentences_of(re.sub(r"\s+(?=</answer>)", "", before) + " _")[-1])[:-1]
    after = plain(sentences_of("_ " + re.sub(r"(?<=<answer>)\s+", "", after))[0])[1:]
    earlier = [m for m in form.mentions(before)[-1:] if HEDGE.search(before, m.end)]
    later = [m for m in form.mentions(after)[:1] if HEDGE.search(after, 0, m.start)]
    if not earlier and not later:
        return marked.text
    lead = before[earlier[0].start :] if earlier else ""
    return f"{lead} **{marked.text}** {after}".strip()


def _closing(sentences: Sequence[str], form: AnswerForm) -> str | None:
    """The last sentence that states a value, unless the reply goes on to doubt it."""
    while sentences and _AFTERWORD.search(sentences[-1]):
        sentences = sentences[:-1]
    if sentences and sentences[-1].rstrip("*").endswith(":"):
        return None  # The reply breaks off.
    best, best_size = None, 0
    for sentence in sentences[-form.reach :]:
        text = plain(sentence).strip(" *")
        mentions = () if text.endswith((":", "?")) else form.mentions(text)
        size = max((mention.size for mention in mentions), default=0)
        if size and size >= best_size:
            best, best_size = sentence, size
        elif _DOUBT.search(text):
            best, best_size = None, 0
    return best


def _sentences(text: str, form: AnswerForm) -> list[str]:
    sentences = sentences_of(text)
    if not form.is_list:
        return sentences
    joined = []
    for is_item, run in groupby(sentences, lambda sentence: _holds_only_items(sentence, form)):
        group = list(run)
        joined += [" ".join(group)] if is_item else group
    return joined


def _holds_only_items(sentence: str, form: AnswerForm) -> bool:
    """Whether a line is one item of a list, or several items and no other word."""
    text = plain(sentence)
    mentions = form.mentions(text)
    if len(mentions) != 1:
        return False
    items = mentions[0].value
    is_bare = isinstance(items, tuple) and len(items) == len(re.findall(r"\w+", text))
    return mentions[0].size == 1 or is_bare
