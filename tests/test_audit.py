"""Each kind of mistake is planted in gold traces, and the audit must give its kind and place back.

A trace is held as steps of expansions of lines. A planter changes that, and says where.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, product
from random import Random

import pytest
from support import ROOT, SUMS, WORLD, graded

from secot.data.splits import split_problems
from secot.search.breadth_first import breadth_first
from secot.search.tree import Branch
from secot.tasks import grade, load_task
from secot.tasks.gridworld.generate import random_worlds
from secot.tasks.gridworld.world import GridSpace
from secot.traces.audit import audit
from secot.traces.format import DEAD, LIVE, STEP_END, TERMINAL, TraceFormat
from secot.traces.writer import (
    answer_block,
    gold_completion,
    gold_tree,
    marker_of,
    retrace,
    shows_state,
)

sys.path.append(str(ROOT))
JUGS = "examples.jugs:Jugs"
GRID = load_task("gridworld")
ROUNDS, ENOUGH = 48, 8
"""Tries and plantings of each kind, in each format."""


@dataclass(eq=False)
class Written:
    branch: Branch
    marker: str


@dataclass(eq=False)
class Group:
    """The lines that expand one state."""

    state: str
    lines: list = field(default_factory=list)


class Trace:
    def __init__(self, task, problem, trace_format, random):
        self.task, self.problem, self.format, self.random = task, problem, trace_format, random
        self.space = task.space(problem, trace_format.search_direction)
        self.tree = tree = gold_tree(task, problem, trace_format)
        self.steps = [[self.group(*expansion) for expansion in step] for step in tree.steps]
        self.root = tree.root
        if trace_format.tree_mode:
            self.steps = [[group] for step in self.steps for group in step]
        self.back = self.group("", retrace(tree)) if trace_format.backtrack else None
        actions = [branch.action for branch in tree.path]
        self.answer = task.read_answer(actions, trace_format.search_direction)

    def group(self, state, branches=None):
        branches = self.space.moves(state) if branches is None else branches
        return Group(state, [Written(b, marker_of(b, self.format)) for b in branches])

    @property
    def groups(self):
        return [(step, group) for step in self.steps for group in step]

    def number(self, step):
        return 1 + self.format.tree_mode + next(n for n, s in enumerate(self.steps) if s is step)

    def pick(self, choices):
        if not (choices := list(choices)):
            raise LookupError
        return self.random.choice(choices)

    def line(self, wanted=lambda line: True):
        return self.pick((s, g, line) for s, g in self.groups for line in g.lines if wanted(line))

    def write(self):
        """The text, and where each line and each tree-mode heading begins."""
        text, starts = "<think>\n", {}
        if self.format.tree_mode:
            starts["root"] = len(text)
            text += f"{self.root}{STEP_END}\n"
        headed = [(f"Step {n}", step) for n, step in enumerate(self.steps, 1)]
        for heading, step in headed + ([("Backtrack", [self.back])] if self.back else []):
            starts[id(step)] = starts[step[0]] = len(text)
            text += step[0].state if self.format.tree_mode else heading
            lines = [line for group in step for line in group.lines]
            for line in lines:
                starts[line] = len(text) + 1
                state = f"\n{line.branch.state}" * shows_state(self.task, self.format)
                text += f"\n{line.branch.action}{state}{line.marker}"
            text += "\n" * (not lines) + STEP_END + "\n"
        text += "</think>\n"
        starts["answer"] = len(text)
        return text + answer_block(self.answer), starts

    def begin(self, group):
        return group if self.format.tree_mode else group.lines[0]


# Planters. Each returns the kind, the step, what begins at the place, and other fields to expect.


def nonsense(line):
    return Written(Branch("leap", "(99, 99)"), line.marker)


def wrong_next(t):
    step, group, line = t.line()
    wrong = group.lines[group.lines.index(line)] = nonsense(line)
    return f"wrong next {t.task.state_noun}", t.number(step), wrong, {"due": line.branch.state}


def illegal_move(t):
    return "illegal move", *wrong_next(t)[1:3], {}


def missing_branch(t):
    step, group = t.pick((s, g) for s, g in t.groups if len(g.lines) > 1)
    lines = [line for each in step for line in each.lines]
    line = t.pick(group.lines)
    at = lines.index(line)
    group.lines.remove(line)
    place = lines[at + 1] if at + 1 < len(lines) else lines[at - 1]
    return "missing branch", t.number(step), place, {"due": line.branch.state}


def extra_branch(t):
    step, group, line = t.line()
    extra = nonsense(line)
    group.lines.insert(group.lines.index(line) + t.random.randint(0, 1), extra)
    return "extra branch", t.number(step), extra, {}


def swapped_branches(t):
    step, group = t.pick((s, g) for s, g in t.groups if len(g.lines) > 1)
    at = t.random.randrange(len(group.lines) - 1)
    group.lines[at : at + 2] = reversed(group.lines[at : at + 2])
    return "branches out of order", t.number(step), group.lines[at], {}


def remarked(t, wanted, marker, kind):
    step, _, line = t.line(wanted)
    line.marker = marker
    return kind.format(line.branch.reason), t.number(step), line, {}


def missed_dead_end(t):
    def is_dead(line):
        return line.marker == DEAD and line.branch.status == "dead"

    return remarked(t, is_dead, LIVE, "missed {}")


def revisited(t):
    def is_seen(line):
        return line.marker == DEAD and line.branch.status == "seen"

    return remarked(t, is_seen, LIVE, f"revisited {t.task.state_noun}")


def false_dead_end(t):
    return remarked(t, lambda line: line.branch.status == "live", DEAD, "false dead end")


def false_goal(t):
    goals = {line.branch.action for _, g in t.groups for line in g.lines if line.marker == TERMINAL}

    def is_no_goal(line):  # Where states are hidden, an action is all that tells a goal.
        return line.marker == LIVE and (
            shows_state(t.task, t.format) or line.branch.action not in goals
        )

    return remarked(t, is_no_goal, TERMINAL, "false goal")


def missed_goal(t):
    goals = [(s, line) for s, g in t.groups for line in g.lines if line.marker == TERMINAL]
    for _, line in goals:
        line.marker = LIVE
    return "missed goal", t.number(goals[0][0]), goals[0][1], {}


def other_state(t, kind, states_before):
    """Expand one of `states_before(groups so far)` in place of the state that is due."""
    groups = t.groups
    at = t.pick(range(1, len(groups)))
    step, due = groups[at]
    state = t.pick(states_before([group for _, group in groups[:at]]))
    everything = {t.root, *(line.branch.state for _, g in groups for line in g.lines)}
    wrong = t.group(state)
    alike = [s for s in everything - {state} if t.space.moves(s) == t.space.moves(state)]
    if state == due.state or alike or not wrong.lines or not due.lines:
        raise LookupError  # The text could not tell which state was expanded.
    step[step.index(due)] = wrong
    return kind, t.number(step), t.begin(wrong), {"state": state, "due": due.state}


def listed(groups, *statuses):
    lines = (line for group in groups for line in group.lines)
    return [line.branch.state for line in lines if line.branch.status in statuses]


def expanded_twice(t):
    kind = f"{t.task.state_noun} expanded twice"
    return other_state(t, kind, lambda before: [group.state for group in before])


def dead_expanded(t):
    reasons = {line.branch.state: line.branch.reason for _, g in t.groups for line in g.lines}
    kind, step, place, fields = other_state(t, "dead cell expanded", lambda g: listed(g, "dead"))
    return kind if t.format.marked else f"missed {reasons[fields['state']]}", step, place, fields


def unlisted_expanded(t):
    def unlisted(before):
        known = {t.root, *listed(before, "live", "dead", "seen")}
        later = listed([group for _, group in t.groups], "live")
        far = ["(77, 78)"] * (t.task.state_noun == "cell")
        return [state for state in [*later, *far] if state not in known]

    return other_state(t, f"unlisted {t.task.state_noun} expanded", unlisted)


def waiting_pairs(t):
    """Each expansion with the next, if the next one's state was listed before both."""
    groups = t.groups
    for at, ((step, one), (later, two)) in enumerate(pairwise(groups)):
        before = listed([group for _, group in groups[:at]], "live")
        differ = [a.branch[:2] for a in one.lines] != [a.branch[:2] for a in two.lines]
        if two.state in before and one.lines and two.lines and differ:
            yield step, one, later, two


def out_of_turn(t):
    if t.format.depth_first:

        def waiting(before):
            return [s for s in listed(before, "live") if s not in [g.state for g in before]]

        return other_state(t, "frontier out of order", waiting)
    step, one, later, two = t.pick(waiting_pairs(t))
    here, there = step.index(one), later.index(two)
    step[here], later[there] = two, one
    return "frontier out of order", t.number(step), t.begin(two), {"due": one.state}


def dropped(t):
    step, one, _, two = t.pick(p for p in waiting_pairs(t) if t.format.tree_mode or p[0] is p[2])
    number, text = t.number(step), [line.branch[:2] for line in one.lines]
    if sum([line.branch[:2] for line in g.lines] == text for _, g in t.groups) > 1:
        raise LookupError
    step.remove(one)
    t.steps = [step for step in t.steps if step]
    return f"dropped frontier {t.task.state_noun}", number, t.begin(two), {"due": one.state}


def wrong_root(t):
    state = t.pick(g.state for _, g in t.groups[1:] if g.lines)
    if t.format.tree_mode:
        t.root = state
        return "wrong root", 1, "root", {"state": state, "due": t.tree.root}
    t.steps[0] = [t.group(state)]
    return "wrong root", 1, t.steps[0][0].lines[0], {"due": t.root}


def wrong_body(t):
    step, group = t.pick((s, g) for s, g in t.groups[1:] if g.lines)
    other = t.group(t.root).lines
    t.pick([0] * ([a.branch[:2] for a in other] != [a.branch[:2] for a in group.lines]))
    group.lines = other
    return f"wrong {t.task.state_noun} expanded", t.number(step), other[0], {"due": group.state}


def stopped_early(t):
    goal = next(
        n
        for n, s in enumerate(t.steps)
        if any(line.marker == TERMINAL for g in s for line in g.lines)
    )
    t.steps, t.back = t.steps[: t.pick(range(1, goal + 1))], None
    last = t.pick([line for group in t.steps[-1] for line in group.lines][-1:])
    return "stopped early", t.number(t.steps[-1]) + 1, last, {}


def goes_on(t):
    t.steps.append([t.group(t.root)])
    return "missed goal", len(t.steps), id(t.steps[-1]), {}


def wrong_backtrack(t):
    at = t.pick(range(len(t.back.lines) if t.back else 0))
    t.back.lines[at] = nonsense(t.back.lines[at])
    return "wrong backtrack", len(t.steps) + 1, t.back.lines[at], {}


WRONG_ANSWERS = {"Game24": "1 + 1", "Gsm8k": "-5", "Gridworld": "left", "Jugs": "empty"}


def miscopied(t):
    t.answer = WRONG_ANSWERS.get(type(t.task).__name__) or str(t.answer == "false").lower()
    is_moves = t.answer in ("left", "empty")
    number = len(t.steps) + t.format.tree_mode + bool(t.back) + 1
    return "miscopied answer", number, ("answer", len("<answer>\n") * is_moves), {}


def leaving_the_path(t, status):
    """A step of a chain, and a branch there that is dead or on no shortest solution."""
    at = t.pick(range(len(t.steps)))
    [group] = t.steps[at]

    def is_off(branch):
        rest = breadth_first(t.space, branch.state)
        return status == "dead" or not rest or at + 1 + len(rest.path) > len(t.steps)

    branch = t.pick(b for b in t.space.moves(group.state) if b.status == status and is_off(b))
    group.lines = [Written(branch, LIVE)]
    t.steps, t.back = t.steps[: at + 1], None
    miscopied(t)
    return at + 1, group.lines[0]


def wrong_turn(t):
    number, line = leaving_the_path(t, "live")
    return "wrong turn", number, id(t.steps[-1]), {"state": line.branch.state}


def steps_on_a_dead_end(t):
    number, line = leaving_the_path(t, "dead")
    return f"missed {line.branch.reason}", number, line, {"state": line.branch.state}


def wrong_arithmetic(t):
    step, _, line = t.line(lambda line: "=" in line.branch.action and line.marker != DEAD)
    action = line.branch.action
    action = action.replace(">>", "1>>") if ">>" in action else action.split("= ")[0] + "= 9999"
    line.branch = line.branch._replace(action=action)
    return "wrong arithmetic", t.number(step), line, {}


LINES = [wrong_next, missing_branch, extra_branch, swapped_branches, false_dead_end]
ENDS = [false_goal, missed_goal, stopped_early, miscopied]
STATES = [expanded_twice, unlisted_expanded, out_of_turn]
EXHAUSTIVE = [*LINES, *ENDS, *STATES, wrong_root, goes_on]
BLOCKS = [*LINES, *ENDS, wrong_root, wrong_body]
CHAIN = [*ENDS, illegal_move, goes_on]
WALLS = [missed_dead_end, dead_expanded]
COT, TREE, MARKED = {"trace": "cot"}, {"trace": "se-cot-tree"}, {"marked": True}
DEPTH_FIRST = {"depth_first": True, "marked": True}
PLANS = [
    *(
        ("gridworld", {"direction": direction, **options}, planters)
        for direction in ("backward", "forward")
        for options, planters in [
            ({}, [*EXHAUSTIVE, dropped, dead_expanded, wrong_backtrack]),
            (MARKED, [*EXHAUSTIVE, *WALLS, dropped, revisited, wrong_backtrack]),
            (DEPTH_FIRST, [*EXHAUSTIVE, *WALLS, revisited, wrong_backtrack]),
            (TREE, [*BLOCKS, *STATES, *WALLS, dropped]),
            (COT, [*CHAIN, wrong_turn, steps_on_a_dead_end]),
        ]
    ),
    ("gridworld", {"backtrack": False}, [*EXHAUSTIVE, dropped]),
    ("gridworld", COT | {"backtrack": True}, [*CHAIN, wrong_backtrack]),
    ("gridworld", {"search_width": 3, **MARKED}, [*CHAIN, missed_dead_end, wrong_backtrack]),
    ("game24", COT, [*CHAIN, wrong_turn, steps_on_a_dead_end, wrong_arithmetic]),
    ("game24", {}, [*CHAIN, wrong_arithmetic]),
    ("game24", {"backtrack": True, **MARKED}, [*CHAIN, wrong_backtrack]),
    ("game24", TREE, [*BLOCKS, missed_dead_end, wrong_arithmetic]),
    ("prontoqa", COT, [*CHAIN, wrong_turn]),
    ("prontoqa", {}, [*EXHAUSTIVE, dropped]),
    ("prontoqa", DEPTH_FIRST, EXHAUSTIVE),
    ("prontoqa", TREE, [*BLOCKS, *STATES, dropped]),
    ("gsm8k", COT, [wrong_arithmetic]),
    (JUGS, COT, [*CHAIN, wrong_turn]),
    (JUGS, {}, [*EXHAUSTIVE, dropped]),
    (JUGS, DEPTH_FIRST, [*EXHAUSTIVE, revisited]),
    (JUGS, TREE, [*BLOCKS, *STATES, dropped]),
]


def problems_of(name, count=12):
    task = load_task(name, {"train_size": 6} if name == "gridworld" else {})
    if name == "gsm8k":
        return task, [task.parse(row) for row in SUMS[:count]]
    return task, [problem for problem, _ in split_problems(task, "train", 0, range(count))]


@pytest.mark.parametrize(
    ("name", "options", "planters"), PLANS, ids=[f"{name} {options}" for name, options, _ in PLANS]
)
def test_a_planted_mistake_comes_back_with_its_kind_and_place(name, options, planters):
    task, problems = problems_of(name)
    trace_format, planted = TraceFormat(**options).resolve(task), Counter()
    gold = Trace(task, problems[0], trace_format, None).write()[0]
    assert gold == gold_completion(task, problems[0], trace_format)
    for planter, seed in product(planters, range(ROUNDS)):
        if planted[planter] == ENOUGH:
            continue
        problem = problems[seed % len(problems)]
        trace = Trace(task, problem, trace_format, Random(seed))
        try:
            kind, step, place, fields = planter(trace)
        except LookupError:  # This problem has no room for that mistake.
            continue
        planted[planter] += 1
        text, starts = trace.write()
        place, offset = place if isinstance(place, tuple) else (place, 0)
        mistake = audit(task, problem, text, grade(task, problem, text), trace_format)
        expected = {"kind": kind, "step": step, "start": starts[place] + offset, **fields}
        found = mistake and {key: getattr(mistake, key) for key in expected}
        assert found == expected, f"{planter.__name__}, seed {seed}: {mistake}\n{text}"
        assert mistake.start < mistake.end <= len(text)
    assert [planter.__name__ for planter in planters if not planted[planter]] == []


@pytest.mark.parametrize(("name", "options"), [plan[:2] for plan in PLANS], ids=str)
def test_a_right_trace_that_is_cut_off_has_no_other_mistake(name, options):
    task, problems = problems_of(name, 4)
    trace_format, random = TraceFormat(**options).resolve(task), Random(0)
    for problem in problems:
        text = gold_completion(task, problem, trace_format)
        assert audit(task, problem, text, grade(task, problem, text), trace_format) is None
        text = text[: random.randrange(len(text))]
        verdict = grade(task, problem, text, cut_off=True)
        assert audit(task, problem, text, verdict, trace_format).kind == "cut off"


@pytest.mark.parametrize("family", ["tree", "scatter"])
def test_a_direct_answers_mistake_tells_one_story(family):
    random, kinds = Random(0), set()
    worlds = random_worlds(family, 5, 5, 8, random)
    for _ in range(150):
        world = next(worlds)
        moves = [branch.action for branch in GRID.gold(world)]
        moves = moves[: random.randint(1, len(moves))]
        moves += random.choices(["up", "down", "left", "right"], k=random.randint(0, 3))
        text = f"Go up? No.\n<answer>\n{', '.join(moves)}\n</answer>"
        row = graded(GRID, world, text)
        if row["correct"]:
            continue
        mistake, cells = row["mistake"], [world.start]
        for move in moves:
            dx, dy = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}[move]
            cells.append((cells[-1][0] + dx, cells[-1][1] + dy))
        left = world.distances[world.start]
        step = next((n for n, c in enumerate(cells) if world.distances.get(c) != left - n), None)
        kinds.add(mistake["kind"])
        if step is None:
            assert (mistake["kind"], mistake["state"]) == ("stopped early", str(cells[-1]))
            continue
        assert (mistake["step"], mistake["state"]) == (step, str(cells[step]))
        assert mistake["detail"].startswith(
            f"move {step} ({moves[step - 1]}) leads from {cells[step - 1]} to {cells[step]}"
        )
        assert text[mistake["start"] : mistake["end"]] == moves[step - 1]
        assert text[: mistake["start"]].count(",") == step - 1
        if cells[step - 1] != world.goal:
            crashed = bool(world.blocker(cells[step]))
            assert mistake["kind"] == (row["failure"] if crashed else "wrong turn")
            assert world.distances[tuple(map(int, mistake["due"][1:-1].split(",")))] == left - step
    assert kinds >= {"wrong turn", "hit a wall", "left the grid", "stopped early", "missed goal"}


def test_a_detour_is_no_mistake_where_the_task_allows_it():
    task = load_task(JUGS)
    jugs = task.parse({"small": 2, "large": 3, "goal": 2})
    steps = f"Step 1\nempty\n0 0{LIVE}{STEP_END}\nStep 2\nfill\n2 0{TERMINAL}{STEP_END}"
    row = graded(task, jugs, f"<think>\n{steps}\n</think>\n<answer>pour</answer>")
    assert row["mistake"]["kind"] == "miscopied answer"


@pytest.mark.parametrize("known", [TraceFormat(**TREE).resolve(GRID), None])
def test_a_tree_search_that_runs_dry_finds_no_goal(known):
    world = GRID.parse(WORLD)
    gold = gold_completion(GRID, world, TraceFormat(**TREE).resolve(GRID))
    blocks = STEP_END.join(gold.split(STEP_END)[:2]).replace(LIVE, DEAD)
    row = graded(GRID, world, f"{blocks}{STEP_END}\n</think>\n{answer_block('')}", known)
    assert (row["failure"], row["mistake"]["kind"]) == ("no goal found", "false dead end")


@pytest.mark.parametrize("options", [{}, DEPTH_FIRST, TREE, COT, {"trace": "direct"}], ids=str)
def test_the_audits_work_is_linear_in_a_large_world(options, monkeypatch):
    """In an open world, a path can be a shortest one and share no cell with the solver's."""
    empty = {"world_size_x": 60, "world_size_y": 60, "goal": [59, 59], "wall": [], "pit": []}
    world, trace_format = GRID.parse(WORLD | empty), TraceFormat(**options).resolve(GRID)
    if trace_format.searches:
        text = gold_completion(GRID, world, trace_format)
        at = text.rindex("up\n", 0, text.index(TERMINAL) - 100)
        text = f"{text[:at]}leap{text[at + 2 :]}"
    else:
        walled = GRID.parse(WORLD | empty | {"wall": [[x, 1] for x in range(59)]})
        text = gold_completion(GRID, walled, trace_format).replace("up\n(59, 59)", "leap\n(0, 0)")
        text = text.replace("up\n</answer>", "left\n</answer>")
    calls, moves = Counter(), GridSpace.moves
    monkeypatch.setattr(GridSpace, "moves", lambda *a: calls.update(["moves"]) or moves(*a))
    mistake = audit(GRID, world, text, grade(GRID, world, text), trace_format)
    assert mistake.step > 100
    assert calls["moves"] < 4 * 60 * 60
