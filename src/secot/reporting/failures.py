"""Failed samples, as the page's browser and `secot show` display them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from secot.files import Row
from secot.records.evaluation import Sample, read_samples
from secot.reporting.blocks import Block, Cards
from secot.reporting.results import Method
from secot.tasks.base import Picture, Task

_CONTEXT = 400


def drawn(
    task: Task[Any], problem: Any, sample: Sample
) -> tuple[Picture | None, tuple[int, int] | None]:
    """The problem with the answer's path, and the column and row where the first mistake lies."""
    picture = task.picture(problem, task.find_answer(sample.completion) or "")
    wrong = sample.mistake.state if sample.mistake else None
    cells = enumerate(picture.rows if picture else ())
    places = ((x, y) for y, line in cells for x, (state, _) in enumerate(line) if state == wrong)
    return picture, next(places, None)


def excerpt(sample: Sample, context: int) -> tuple[str, str, str]:
    """The text before, in and after the first mistake, with a count of whatever is left out."""
    text, mistake = sample.completion, sample.mistake
    start, end = (mistake.start, min(mistake.end, mistake.start + context)) if mistake else (0, 0)
    before, after = text[:start], text[end:]
    if len(before) > context:
        before = f"[{len(before) - context:,} characters before]\n{before[-context:]}"
    if len(after) > context:
        after = f"{after[:context]}\n[{len(after) - context:,} characters more]"
    return before, text[start:end], after


def _chosen(method: Method, limit: int) -> set[int]:
    """Rows of the first seed, taking turns among the kinds of mistake."""
    kinds = defaultdict(list)
    for place, sample in enumerate(method.samples):
        if sample.mistake and not sample.correct:
            kinds[sample.mistake.kind].append(place)
    turns = [place for turn in zip_longest(*kinds.values()) for place in turn if place is not None]
    return set(turns[:limit])


def _card(label: str, sample: Sample, task: Task[Any] | None) -> Row:
    card = {**dict(sample), "method": label, "excerpt": excerpt(sample, _CONTEXT), "grid": None}
    if task is None:
        return card | {"statement": str(sample.problem)}
    problem = task.parse(sample.problem)
    picture, wrong = drawn(task, problem, sample)
    if picture is None:
        return card | {"statement": task.prompt(problem)[-1]["content"]}
    squares: dict[str, str] = defaultdict(str)
    for y, line in enumerate(picture.rows):
        for x, (_, kind) in enumerate(line):
            squares[kind] += f"M{x} {y}h1v1h-1z"
    size = {"width": len(picture.rows[0]), "height": len(picture.rows)}
    corners = f"{picture.rows[-1][0][0]} to {picture.rows[0][-1][0]}"
    return card | {"grid": {**size, "squares": squares, "wrong": wrong}, "statement": corners}


def failure_cards(methods: Sequence[Method], task: Task[Any] | None, limit: int) -> Iterator[Block]:
    cards = []
    for method in methods:
        if places := _chosen(method, limit):
            cards += [
                _card(method.label, sample, task) | {"row": place + 1}
                for place, sample in enumerate(read_samples(method.results[0].folder))
                if place in places
            ]
    if cards:
        failed = sum(not s.correct for m in methods for r in m.results for s in r.samples)
        note = (
            f"{len(cards):,} of {failed:,} failures: up to {limit} per method, from its first "
            "seed. secot show draws any row of samples.jsonl in full."
        )
        yield Cards("Failed samples", "failures", cards, note)
