"""The samples that the page's viewer plays, as the JSON that `viewer.js` reads.

The page holds a few problems, however many were tested, and every method's answer to each of them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import Any, TypedDict

from secot.errors import printable
from secot.files import read_rows
from secot.records.evaluation import SAMPLES, Sample
from secot.reporting.blocks import Viewer
from secot.reporting.comparison import Comparison
from secot.reporting.results import Method
from secot.tasks.base import Picture, Task
from secot.traces.audit import guess_format
from secot.traces.format import TraceFormat
from secot.traces.replay import Replay, replay

SOLVED = 5
"""Solved samples for each method."""
MAX_CHARS = 100_000
"""Of one trace."""


class _Grid(TypedDict):
    kinds: list[list[str]]
    columns: list[str]
    rows: list[str]


class _Mistake(TypedDict):
    kind: str
    detail: str
    step: int | None
    span: tuple[int, int]
    cell: int | None
    due: int | None
    """The cell that should have come there."""
    node: int | None


class _Answer(TypedDict):
    """Cells are counted along the rows of the grid. Spans count characters of `text`."""

    correct: bool
    verdict: str
    facts: str
    text: str
    mistake: _Mistake | None
    nodes: list[tuple[str, str, int | None, str, int, int | None, int | None, int | None]]
    """State, action, parent, fate, listed, expanded and dropped, as in `replay.Node`, and cell."""
    frames: list[tuple[str, int, int, int, int | None, list[int | None]]]
    """Kind, step, start, end, node and path, as in `replay.Frame`. The path is of cells."""


class _Problem(TypedDict):
    row: int
    name: str
    statement: str
    grid: _Grid | None
    answers: list[_Answer]


def example_row(comparison: Comparison) -> int:
    """A short problem, though not the shortest, among those that most methods solve."""
    results = [method.results[0] for method in comparison.methods]
    solvers = [
        sum(s.correct for s in row) for row in zip(*(r.samples for r in results), strict=True)
    ]
    lengths = [sum(row) for row in zip(*(result.characters for result in results), strict=True)]
    most = max(solvers)
    rows = sorted((row for row, n in enumerate(solvers) if n == most), key=lengths.__getitem__)
    return rows[len(rows) // 4]


def chosen_rows(comparison: Comparison, failures: int) -> list[int]:
    """The first is the one that the viewer opens with. Methods share problems where they can."""
    rows: dict[int, None] = {}
    for method in comparison.methods:
        rows |= dict.fromkeys(_solved(comparison, method, rows))
    for method in comparison.methods:
        rows |= dict.fromkeys(_failed(method, failures, rows))
    return list(rows)


def _solved(comparison: Comparison, method: Method, taken: Collection[int]) -> list[int]:
    """Long searches first, if possible without a mistake and from the subset of the findings."""
    samples = method.samples
    if sum(samples[row].correct for row in taken) >= SOLVED:
        return []
    places = method.places[comparison.main]
    rows = [row for row in places if samples[row].correct and not samples[row].mistake]
    if len(rows) < SOLVED:
        rows = [row for row, sample in enumerate(samples) if sample.correct]
    rows.sort(key=method.results[0].characters.__getitem__)
    return [rows[len(rows) * n // (SOLVED + 1)] for n in range(SOLVED, 0, -1) if rows]


def _failed(method: Method, limit: int, taken: Collection[int]) -> list[int]:
    """Taking turns among the kinds of mistake."""
    kinds = defaultdict(list)
    for row in sorted(range(len(method.samples)), key=lambda row: row not in taken):
        if not (sample := method.samples[row]).correct:
            kinds[sample.mistake.kind if sample.mistake else sample.failure].append(row)
    turns = [row for turn in zip_longest(*kinds.values()) for row in turn if row is not None]
    return turns[:limit]


def full_samples(comparison: Comparison, rows: Collection[int]) -> dict[int, list[Sample]]:
    """For each row, every method's sample with its text, from the first seed."""
    samples: dict[int, list[Sample]] = {row: [] for row in rows}
    for method in comparison.methods:
        for row, (where, values) in enumerate(read_rows(method.results[0].folder / SAMPLES)):
            if row in samples:
                samples[row].append(Sample.of(values, where))
    return samples


def statement(task: Task[Any] | None, sample: Sample) -> str:
    if task is None:
        return json.dumps(sample.problem, ensure_ascii=False)
    return task.prompt(task.parse(sample.problem))[-1]["content"]


def viewer(comparison: Comparison, samples: dict[int, list[Sample]]) -> Viewer:
    problems = [_problem(comparison, row, answers) for row, answers in samples.items()]
    note = (
        f"The page holds {len(problems):,} of {len(comparison.methods[0].samples):,} problems, "
        "chosen to show successes and each kind of mistake, so their shares mean nothing. Answers "
        "are the first seed's. “secot show FOLDER --row N” draws any other."
    )
    if comparison.task is None:
        name = comparison.methods[0].summary.origin.task
        note += f" For the task's own prompts, pictures and moves, report with --task {name}."
    return Viewer({"methods": comparison.labels, "problems": problems}, note)


def _problem(comparison: Comparison, row: int, samples: Sequence[Sample]) -> _Problem:
    task, first = comparison.task, samples[0]
    picture = _picture(task, first)
    states = [state for line in picture.rows for state, _ in line] if picture else []
    cells = {state: place for place, state in enumerate(states)}
    axes = comparison.methods[0].summary.sizes.axes
    return {
        "row": row + 1,
        "name": ", ".join([f"row {row + 1}", *(f"{a} {first.features[a]:g}" for a in axes)]),
        "statement": printable(statement(task, first)),
        "grid": grid_of(task, first),
        "answers": [
            _answer(method, comparison.tasks[method.label], sample, cells)
            for method, sample in zip(comparison.methods, samples, strict=True)
        ],
    }


def _picture(task: Task[Any] | None, sample: Sample) -> Picture | None:
    return task.picture(task.parse(sample.problem)) if task else None


def grid_of(task: Task[Any] | None, sample: Sample) -> _Grid | None:
    """The axes have labels if each state is a pair of coordinates."""
    if not (picture := _picture(task, sample)):
        return None
    top = [re.findall(r"-?\d+", state) for state, _ in picture.rows[0]]
    left = [re.findall(r"-?\d+", line[0][0]) for line in picture.rows]
    has_axes = all(len(pair) == 2 for pair in (*top, *left)) and len({y for _, y in top}) == 1
    return {
        "kinds": [[kind for _, kind in line] for line in picture.rows],
        "columns": [x for x, _ in top] if has_axes else [],
        "rows": [y for _, y in left] if has_axes else [],
    }


def _played(method: Method, task: Task[Any] | None, sample: Sample, text: str) -> Replay:
    problem = task.parse(sample.problem) if task else None
    trace_format = method.summary.origin.format
    if task:
        trace_format = (
            trace_format.resolve(task) if trace_format else guess_format(task, problem, text)
        )
    return replay(task, problem, text, trace_format or TraceFormat())


def _facts(sample: Sample, played: Replay) -> str:
    tokens, budget = sample.cost.completion_tokens, sample.conditions.budget
    facts = [f"{tokens:,.0f} tokens written." if tokens is not None else ""]
    facts.append(f"Its budget was {budget:,}." if budget is not None else "")
    if sample.conditions.fits is False:
        facts.append("The solver's trace would not have fitted.")
    if played.guessed:
        facts.append("The text does not say which state a branch leaves, so edges are guesses.")
    if len(sample.completion) > MAX_CHARS:
        facts.append(f"Only {MAX_CHARS:,} of {len(sample.completion):,} characters are shown.")
    return " ".join(filter(None, facts))


def _answer(
    method: Method, task: Task[Any] | None, sample: Sample, cells: dict[str, int]
) -> _Answer:
    text = sample.completion[:MAX_CHARS]
    played = _played(method, task, sample, text)
    mistake: _Mistake | None = None
    if found := sample.mistake:
        mistake = {
            "kind": found.kind,
            "detail": found.detail,
            "step": found.step,
            "span": (min(found.start, len(text)), min(found.end, len(text))),
            "cell": cells.get(found.state or ""),
            "due": cells.get(found.due or "") if found.due != found.state else None,
            "node": played.node_of(found),
        }
    return {
        "correct": sample.correct,
        "verdict": ": ".join(filter(None, [sample.failure, sample.detail])),
        "facts": _facts(sample, played),
        "text": text,
        "mistake": mistake,
        "nodes": [
            (
                # A state that is all the actions so far is told by the last of them.
                n.state.rpartition("\n")[2],
                n.action,
                n.parent,
                n.fate,
                n.listed,
                n.expanded,
                n.dropped,
                cells.get(n.state),
            )
            for n in played.nodes
        ],
        "frames": [
            (f.kind, f.step, f.start, f.end, f.node, [cells.get(state) for state in f.path])
            for f in played.frames
        ],
    }
