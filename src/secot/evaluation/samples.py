"""One graded answer as a row of `samples.jsonl`, and `summary.json` from those rows alone."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from secot.evaluation.statistics import pass_at, rate
from secot.files import Row, stable_hash
from secot.records.runs import FORMAT_VERSION
from secot.tasks import grade
from secot.tasks.base import UNPARSABLE, Task
from secot.traces.audit import audit
from secot.traces.format import BACKTRACK, DEAD, TraceFormat
from secot.traces.parser import parse_trace

SUBSETS = ("mix", "inside", "outside", "hardest")
COSTS = ("calls", "prompt_tokens", "completion_tokens", "seconds")


class Item(NamedTuple):
    id: str
    split: str
    problem: Any


def graded_row(
    task: Task[Any],
    item: Item,
    completion: str,
    cut_off: bool,
    trace_format: TraceFormat | None,
    proposed: bool = False,
) -> Row:
    verdict = grade(task, item.problem, completion, cut_off)
    mistake = audit(task, item.problem, completion, verdict, trace_format, proposed)
    answer = "" if cut_off else task.find_answer(completion) or ""
    steps = parse_trace(completion, bool(trace_format and trace_format.tree_mode))
    lines = [line for step in steps if step.heading != BACKTRACK for line in step.lines]
    actions = [line.action for line in lines if line.marker != DEAD]
    return {
        "id": item.id,
        "split": item.split,
        "problem": task.dump(item.problem),
        "completion": completion,
        "correct": verdict.failure is None,
        "failure": verdict.failure,
        "detail": verdict.detail,
        "scores": task.other_scores(item.problem, answer, actions),
        "mistake": mistake._asdict() if mistake else None,
        "features": task.features(item.problem),
        **dict.fromkeys(COSTS),
    }


def describe_task(name: str, task: Task[Any], training_range: Row | None = None) -> Row:
    """What a summary and a report need to know of a task, so that neither has to import it."""
    hardest = task.hardest()
    return {
        "task": name,
        "task_options": task.options.model_dump(mode="json"),
        "axes": list(task.axes),
        "training_range": task.training_range() if training_range is None else training_range,
        "hardest": {"split": hardest[0], "features": hardest[1]} if hardest else None,
    }


def subsets_of(row: Row, facts: Row) -> list[str]:
    """A split of only the largest problems would skew the mix, so it counts in `hardest` alone."""
    features, hardest, ranges = row["features"], facts["hardest"], facts["training_range"]
    figures = []
    if not hardest or row["split"] != hardest["split"]:
        figures.append("mix")
        if ranges:
            inside = all(low <= features[axis] <= high for axis, (low, high) in ranges.items())
            figures.append("inside" if inside else "outside")
    if hardest and all(features[key] == value for key, value in hardest["features"].items()):
        figures.append("hardest")
    return figures


def _share(flags: Iterable[float]) -> Row:
    values = list(flags)
    return rate(sum(values), len(values))


def _ceilings(rows: Sequence[Row], groups: dict[str, list[Row]]) -> Row:
    """What a model that wrote the solver's traces would score. Saved answers may not say."""
    if not all(row.get("fits") is not None for row in rows):
        return {"cannot_fit": None, "ceilings": {}}
    return {
        "cannot_fit": sum(not row["fits"] for row in rows),
        "ceilings": {
            name: fmean(row["fits"] for row in group)
            for name, group in {"all": rows, **groups}.items()
            if group
        },
    }


def summarise(rows: Sequence[Row], facts: Row) -> Row:
    placed = [(row, subsets_of(row, facts)) for row in rows]
    groups = {name: [row for row, figures in placed if name in figures] for name in SUBSETS}
    apart = (None, "cut off", UNPARSABLE)
    samples = len(rows[0].get("attempts", ()))
    return {
        "format_version": FORMAT_VERSION,
        **_share(row["correct"] for row in rows),
        **facts,
        "problems_hash": f"{stable_hash([row['problem'] for row in rows]):x}",
        "figures": {name: _share(row["correct"] for row in groups[name]) for name in SUBSETS},
        "cut_off": _share(row["failure"] == "cut off" for row in rows),
        **_ceilings(rows, groups),
        "unparsable": _share(row["failure"] == UNPARSABLE for row in rows),
        "wrong": _share(row["failure"] not in apart for row in rows),
        "seen_in_training": sum(row["seen_in_training"] for row in rows)
        if all("seen_in_training" in row for row in rows)
        else None,
        "unseen": _share(row["correct"] for row in rows if not row.get("seen_in_training")),
        "scores": {
            score: {name: _share(row["scores"][score] for row in groups[name]) for name in SUBSETS}
            for score in rows[0]["scores"]
        },
        "pass_at": {
            str(k): _share(
                pass_at(k, samples, sum(a["correct"] for a in r["attempts"])) for r in rows
            )
            for k in range(1, samples + 1)
            if k == samples or k.bit_count() == 1
        },
        "failures": dict(Counter(row["failure"] for row in rows if row["failure"]).most_common()),
        "mistakes": dict(Counter(r["mistake"]["kind"] for r in rows if r["mistake"]).most_common()),
        "cost": {
            key: fmean(row[key] for row in rows)
            for key in COSTS
            if all(row[key] is not None for row in rows)
        },
    }


def percent(figure: Row) -> str:
    if figure["rate"] is None:
        return "-"
    return f"{figure['rate']:.1%} ({figure['low'] * 100:.1f} to {figure['high'] * 100:.1f})"


def subset_names(facts: Row) -> dict[str, str]:
    hardest = facts["hardest"]["split"] if facts["hardest"] else "hardest"
    return dict(zip(SUBSETS, ("mix", "inside range", "outside range", hardest), strict=True))


def budget_text(summary: Row) -> str | None:
    """The budget that applied. It differs between problems where the context caps it."""
    if not (most := summary["max_new_tokens"]):
        return None
    least = (summary.get("budget") or {}).get("least", most)
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def ceiling_text(ceiling: float) -> str:
    """Rounded down, so that a ceiling never reads 100%."""
    return f"ceiling {math.floor(1000 * ceiling + 1e-9) / 10:.1f}%"


def print_summary(summary: Row) -> None:
    budget, names = budget_text(summary), subset_names(summary)
    print(f"{summary['metric']}" + (f", within {budget} tokens" if budget else ""))
    ceilings = {names.get(name, name): value for name, value in summary.get("ceilings", {}).items()}
    lines = {label: summary["figures"][name] for name, label in names.items()}
    lines |= {f"{score} (mix)": figures["mix"] for score, figures in summary["scores"].items()}
    lines |= {f"pass@{k}": figure for k, figure in summary["pass_at"].items()}
    lines |= {key.replace("_", " "): summary[key] for key in ("wrong", "unparsable", "cut_off")}
    if summary["seen_in_training"]:
        lines["not in training"] = summary["unseen"]
    for label, figure in lines.items():
        if figure["count"]:
            text = f"  {label:16}{figure['correct']:>8.6g} of {figure['count']:<7}{percent(figure)}"
            ceiling = ceilings.get(label, 1)
            print(f"{text}, {ceiling_text(ceiling)}" if ceiling < 1 else text)
    if count := summary.get("cannot_fit"):
        print(
            f"{count:,} of {summary['count']:,} problems cannot fit: the prompt and the solver's "
            f"trace exceed the budget or the model's context ({ceiling_text(ceilings['all'])})"
        )
    if count := summary["seen_in_training"]:
        print(f"{count:,} of {summary['count']:,} problems were seen in training")
