"""Failed samples, as the page's browser and `secot show` display them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from secot.files import Row, read_rows
from secot.reporting.blocks import Block, Cards
from secot.reporting.results import Method
from secot.tasks.base import Picture, Task

_CONTEXT = 400


def drawn(task: Task[Any], problem: Any, row: Row) -> tuple[Picture | None, tuple[int, int] | None]:
    """The problem with the answer's path, and the column and row where the first mistake lies."""
    picture = task.picture(problem, task.find_answer(row["completion"]) or "")
    wrong = (row["mistake"] or {}).get("state")
    cells = enumerate(picture.rows if picture else ())
    places = ((x, y) for y, line in cells for x, (state, _) in enumerate(line) if state == wrong)
    return picture, next(places, None)


def excerpt(row: Row, context: int) -> tuple[str, str, str]:
    """The text before, in and after the first mistake, with a count of whatever is left out."""
    text, mistake = row["completion"], row["mistake"] or {"start": 0, "end": 0}
    start, end = mistake["start"], min(mistake["end"], mistake["start"] + context)
    before, after = text[:start], text[end:]
    if len(before) > context:
        before = f"[{len(before) - context:,} characters before]\n{before[-context:]}"
    if len(after) > context:
        after = f"{after[:context]}\n[{len(after) - context:,} characters more]"
    return before, text[start:end], after


def _chosen(method: Method, limit: int) -> set[int]:
    """Rows of the first seed, taking turns among the kinds of mistake."""
    kinds = defaultdict(list)
    for place, row in enumerate(method.results[0].rows):
        if not row["correct"]:
            kinds[row["mistake"]["kind"]].append(place)
    turns = [place for turn in zip_longest(*kinds.values()) for place in turn if place is not None]
    return set(turns[:limit])


def _card(label: str, row: Row, task: Task[Any] | None) -> Row:
    card = {**row, "method": label, "excerpt": excerpt(row, _CONTEXT), "grid": None}
    if task is None:
        return card | {"statement": str(row["problem"])}
    problem = task.parse(row["problem"])
    picture, wrong = drawn(task, problem, row)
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
            rows = enumerate(read_rows(method.results[0].folder / "samples.jsonl"))
            cards += [
                _card(method.label, row, task) | {"row": n + 1}
                for n, (_, row) in rows
                if n in places
            ]
    if cards:
        failed = sum(not row["correct"] for m in methods for r in m.results for row in r.rows)
        note = (
            f"{len(cards):,} of {failed:,} failures: up to {limit} per method, from its first "
            "seed. "
            "secot show draws any row of samples.jsonl in full."
        )
        yield Cards("Failed samples", "failures", cards, note)
