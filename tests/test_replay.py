from random import Random

import pytest

from secot.search.breadth_first import breadth_first
from secot.tasks import load_task
from secot.traces.format import TraceFormat
from secot.traces.replay import replay
from secot.traces.writer import gold_completion, gold_tree

FORMATS = [
    {"trace": "cot"},
    {"trace": "se-cot"},
    {"trace": "se-cot", "marked": True},
    {"trace": "se-cot-tree"},
]
CASES = [
    *(
        (name, options)
        for name in ("gridworld", "game24", "examples.jugs:Jugs")
        for options in FORMATS
    ),
    ("gridworld", {"trace": "se-cot", "depth_first": True}),
    ("gridworld", {"trace": "se-cot", "direction": "forward"}),
    ("prontoqa", {"trace": "cot"}),
]


def problems(task, count):
    pool = task.pool("validation")
    return (
        pool[:count] if pool else [next(task.draw("validation", Random(n))) for n in range(count)]
    )


@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_gold_trace_replays_as_the_search_that_wrote_it(name, options):
    task = load_task(name)
    trace_format = TraceFormat(**options).resolve(task)
    for problem in problems(task, 8):
        tree = gold_tree(task, problem, trace_format)
        played = replay(task, problem, gold_completion(task, problem, trace_format), trace_format)
        edges = [(played.nodes[n.parent], n) for n in played.nodes if n.parent is not None]
        assert [(parent.state, child.action, child.state) for parent, child in edges] == [
            (state, branch.action, branch.state)
            for step in tree.steps
            for state, branches in step
            for branch in branches
        ]
        last = max(i for i, frame in enumerate(played.frames) if frame.kind == "expand")
        assert len(played.after(last).path) == len(tree.path) + 1
        assert played.frames[-1].kind == "answer"


def test_a_direct_answer_is_walked_until_it_crashes():
    task = load_task("gridworld")
    [problem] = problems(task, 1)
    text = f"<answer>\n{'up ' * 30}\n</answer>"
    played = replay(task, problem, text, TraceFormat(trace="direct"))
    assert {text[frame.start : frame.end] for frame in played.frames[:-1]} == {"up"}
    assert task.check(problem, "up " * 30).detail.endswith(played.after().dead_ends[0])


def test_walls_are_no_frontier_in_an_unmarked_search():
    task = load_task("gridworld")
    trace_format = TraceFormat().resolve(task)
    for problem in problems(task, 8):
        played = replay(task, problem, gold_completion(task, problem, trace_format), trace_format)
        space = task.space(problem, "backward")
        first = breadth_first(space).steps[0][0].branches
        assert played.after(0).frontier == [b.state for b in first if b.status == "live"]
        assert played.after(0).dead_ends == [b.state for b in first if b.status == "dead"]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_damaged_text_gives_frames_in_order(name, options):
    task, random = load_task(name), Random(0)
    trace_format = TraceFormat(**options).resolve(task)
    for problem in problems(task, 5):
        lines = gold_completion(task, problem, trace_format).split("\n")
        for _ in range(3):
            lines[random.randrange(len(lines))] = random.choice([*lines, "", "[SEP3]", "(99, 9)"])
        text = "\n".join(lines[: random.randint(len(lines) // 2, len(lines))])
        for known in (task, None):
            played = replay(known, problem, text, trace_format)
            starts = [frame.start for frame in played.frames if frame.kind != "answer"]
            assert starts == sorted(starts)
            for index, frame in enumerate(played.frames):
                assert 0 <= frame.start <= frame.end <= len(text)
                assert set(played.after(index).explored) <= {node.state for node in played.nodes}
