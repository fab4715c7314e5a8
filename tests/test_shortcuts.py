"""Change what should not matter in Game of 24 and ProntoQA, and see what the traces give away."""

import re
from random import Random
from statistics import fmean

import pytest

from secot.tasks import content_key, load_task
from secot.tasks.prontoqa.generate import KINDS, random_problem
from secot.tasks.prontoqa.logic import sentences
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion, gold_tree

GAME, LOGIC = load_task("game24"), load_task("prontoqa")
PUZZLES = GAME.pool("train")[:100]
THEORIES = [random_problem(1 + seed % 5, Random(seed)) for seed in range(30)]


def written(task, problem, trace):
    return gold_completion(task, problem, TraceFormat(trace=trace).resolve(task))


def choices(task, problem):
    """Each step's gold branch, with all the branches that the step lists."""
    tree = gold_tree(task, problem, TraceFormat().resolve(task))
    for gold, step in zip(tree.path, tree.steps, strict=True):
        yield gold, [branch for expansion in step for branch in expansion.branches]


@pytest.mark.parametrize("trace", ["direct", "cot", "se-cot", "se-cot-tree"])
def test_the_order_of_the_numbers_changes_neither_the_split_nor_the_trace(trace):
    for puzzle in PUZZLES[:10]:
        shuffled = tuple(Random(0).sample(puzzle, 4))
        assert content_key(GAME, shuffled) == content_key(GAME, puzzle)
        assert written(GAME, shuffled, trace) == written(GAME, puzzle, trace)


def test_drawn_puzzles_ascend_and_a_file_keeps_its_own_order():
    assert all(list(puzzle) == sorted(puzzle) for puzzle in PUZZLES)
    assert GAME.prompt(GAME.parse({"numbers": [8, 1, 3, 1]}))[0]["content"].endswith("8, 1, 3, 1")


def test_the_gold_branch_of_a_narrow_search_has_no_favourite_place():
    roots = [next(choices(GAME, puzzle)) for puzzle in PUZZLES]
    for place in range(5):
        assert 0.1 < fmean(branches[place] == gold for gold, branches in roots) < 0.3


def test_the_order_of_facts_changes_neither_the_split_nor_the_proof():
    for row in THEORIES:
        facts = sentences(row["question"])
        shuffled = LOGIC.parse(row | {"question": " ".join(Random(0).sample(facts, len(facts)))})
        assert content_key(LOGIC, shuffled) == content_key(LOGIC, LOGIC.parse(row))
        assert written(LOGIC, shuffled, "cot") == written(LOGIC, LOGIC.parse(row), "cot")


def test_other_names_give_the_same_search():
    kinds = [kind.removesuffix("pus") for kind in KINDS]
    others = dict(zip(kinds, reversed(kinds), strict=True))

    def other_kind(match):
        other = others[match[0].lower()]
        return other.title() if match[0].istitle() else other

    for row in THEORIES:
        problem = LOGIC.parse(row)

        def rename(text, name=problem.theory.name):
            return re.sub(r"\w+(?=pus)", other_kind, text).replace(name, "Zed")

        renamed = LOGIC.parse({key: rename(text) for key, text in row.items()})
        assert written(LOGIC, renamed, "se-cot") == rename(written(LOGIC, problem, "se-cot"))


def test_the_gold_rule_stands_first_as_often_as_last():
    problems = (LOGIC.parse(random_problem(1 + seed % 5, Random(seed))) for seed in range(500))
    forks = [next(step for step in choices(LOGIC, p) if len(step[1]) > 1) for p in problems]
    assert 0.43 < fmean(listed[0] == gold for gold, listed in forks) < 0.57
