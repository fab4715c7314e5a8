from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SUMS, WORLD, graded

from secot.data.splits import split_problems
from secot.tasks import grade, load_task
from secot.traces.audit import audit
from secot.traces.format import MARKERS, TraceFormat
from secot.traces.parser import parse_trace
from secot.traces.writer import gold_completion, gold_tree

GRID = load_task("gridworld")
TABLE_5 = [
    {"direction": direction, **variant}
    for direction in ("backward", "forward")
    for variant in ({}, {"marked": True}, {"backtrack": False}, {"trace": "cot"})
]
OTHERS = [{"trace": trace} for trace in ("direct", "cot", "se-cot", "se-cot-tree")]
CASES = [
    *product(["gridworld"], [*TABLE_5, *OTHERS, {"depth_first": True}]),
    *product(["game24", "prontoqa"], OTHERS),
    *product(["gsm8k"], OTHERS[:2]),
]


def example(name, options, number):
    task = load_task(name)
    if name == "gsm8k":
        problem = task.parse(SUMS[number])
    else:
        [(problem, _)] = split_problems(task, "train", 0, range(number, number + 1))
    return task, problem, TraceFormat(**options).resolve(task)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_gold_traces_parse_back_and_pass_checker_and_audit(name, options):
    for number in range(12):
        task, problem, trace_format = example(name, options, number)
        text = gold_completion(task, problem, trace_format)
        for known in (trace_format, None):
            row = graded(task, problem, text, known)
            assert (row["correct"], row["mistake"]) == (True, None)
            assert all(row["scores"].values()) or trace_format.trace == "direct"
        steps = [s for s in parse_trace(text, trace_format.tree_mode) if s.heading != "Backtrack"]
        tree = gold_tree(task, problem, trace_format)
        written = [b.action for step in tree.steps for e in step for b in e.branches]
        read = [line.action for step in steps for line in step.lines]
        assert read == ([] if trace_format.trace == "direct" else written)


def test_the_papers_format():
    world = GRID.parse(WORLD | {"world_size_x": 1, "goal": [0, 2], "wall": [], "pit": []})
    assert gold_completion(GRID, world, TraceFormat(marked=True).resolve(GRID)) == (
        "<think>\nStep 1\nup\n(0, 1)[SEP1]\ndown\n(0, 3)[SEP2]\nleft\n(1, 2)[SEP2]\n"
        "right\n(-1, 2)[SEP2][SEP3]\nStep 2\nup\n(0, 0)[SEP4]\ndown\n(0, 2)[SEP2]\n"
        "left\n(1, 1)[SEP2]\nright\n(-1, 1)[SEP2][SEP3]\n"
        "Backtrack\nup\n(0, 1)[SEP1]\nup\n(0, 2)[SEP4][SEP3]\n</think>\n<answer>\nup up\n</answer>"
    )


def mistake_in(text, trace_format):
    world = GRID.parse(WORLD)
    return audit(GRID, world, text, grade(GRID, world, text), trace_format)


@pytest.mark.parametrize(
    ("options", "old", "new", "kind", "step"),
    [
        ({"marked": True}, "(1, 2)[SEP2]", "(1, 2)[SEP1]", "missed wall", 1),
        ({"marked": True}, "(2, 3)[SEP2]", "(2, 3)[SEP1]", "missed edge", 1),
        ({"marked": True}, "(1, 0)[SEP2]", "(1, 0)[SEP1]", "missed pit", 3),
        ({"marked": True}, "(2, 1)[SEP1]", "(2, 1)[SEP2]", "false dead end", 1),
        ({}, "(2, 3)", "(2, 4)", "wrong next cell", 1),
        ({}, "(0, 0)[SEP4]", "(0, 0)[SEP1]", "missed goal", 4),
        ({}, "Backtrack\nup", "Backtrack\nright", "wrong backtrack", 5),
        ({}, "up right right up\n", "up right up\n", "miscopied answer", 6),
        ({"trace": "cot"}, "right\n(1, 1)", "right\n(2, 1)", "illegal move", 2),
        ({"trace": "se-cot-tree"}, "(1, 2)[SEP2]", "(1, 2)[SEP1]", "missed wall", 2),
    ],
)
def test_the_audit_names_a_planted_mistake(options, old, new, kind, step):
    trace_format = TraceFormat(**options).resolve(GRID)
    gold = gold_completion(GRID, GRID.parse(WORLD), trace_format)
    mistake = mistake_in(text := gold.replace(old, new, 1), trace_format)
    assert (mistake.kind, mistake.step) == (kind, step)
    assert new.split("\n")[-1] in text[mistake.start : mistake.end]


@pytest.mark.parametrize(
    ("seen", "kind", "state"),
    [
        ({"wall": []}, "missed wall", "(1, 2)"),
        ({"wall": [[1, 2], [2, 0]]}, "dropped frontier cell", "(2, 0)"),
    ],
)
def test_an_unmarked_trace_shows_its_mistake_in_what_it_expands(seen, kind, state):
    trace_format = TraceFormat().resolve(GRID)
    mistake = mistake_in(
        gold_completion(GRID, GRID.parse(WORLD | seen), trace_format), trace_format
    )
    assert (mistake.kind, mistake.state) == (kind, state)


PIECES = st.sampled_from([*MARKERS, "\n", "Step 2\n", "Backtrack\n", "</think>", "<answer>", "1/0"])


@pytest.mark.parametrize(("name", "options"), CASES[::2], ids=str)
@given(
    edits=st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 60), PIECES | st.text(max_size=5)), max_size=4
    )
)
def test_any_damage_to_a_trace_gets_a_verdict_and_a_place(name, options, edits):
    task, problem, trace_format = example(name, options, 1)
    text = gold_completion(task, problem, trace_format)
    for share, length, piece in edits:
        at = int(share * len(text))
        text = text[:at] + piece + text[at + length :]
    for known in (trace_format, None):
        row = graded(task, problem, text, known)
        assert row["correct"] or 0 <= row["mistake"]["start"] <= row["mistake"]["end"] <= len(text)
