"""Strings of a task that deserve one token each, with the parts whose embeddings sum to theirs."""

from typing import Any

from secot.tasks.base import Task
from secot.tasks.game24 import Game24
from secot.tasks.gridworld.task import Gridworld
from secot.tasks.gridworld.world import name_of
from secot.tasks.prontoqa.generate import kinds_for
from secot.tasks.prontoqa.logic import plural
from secot.tasks.prontoqa.task import ProntoQA

Vocabulary = dict[str, tuple[str, ...]]


def vocabulary_of(task: Task[Any]) -> Vocabulary:
    """Any other task gets only the tokens that are learned from its data."""
    if isinstance(task, Gridworld):
        return _cells(task.options.extent, task.options.prompt == "compact")
    if isinstance(task, ProntoQA):
        return _kinds(task.options.train_hops)
    return _numbers() if isinstance(task, Game24) else {}


def _cells(extent: int, compact: bool) -> Vocabulary:
    """Each cell is one token, whose embedding is the sum of an x part and a y part."""
    side = range(-1, extent + 1)
    cells = {name_of((x, y)): (f"x={x}", f"y={y}") for x in side for y in side}
    tokens: Vocabulary = {name: ("cell", *parts) for name, parts in cells.items()}
    if compact:
        tokens |= {f" #{name}": ("blocked", *parts) for name, parts in cells.items()}
        tokens |= {f" #({a}={n})": (f"{a} line", f"{a}={n}") for a in "xy" for n in side}
    return tokens


def _numbers() -> Vocabulary:
    """Each product of two cards is one token, with whatever stands before it."""
    leads = ("", " ", "\n", "/")
    return {f"{lead}{n}": (f"after {lead!r}", f"n={n}") for lead in leads for n in range(170)}


def _kinds(hops: int) -> Vocabulary:
    """A kind is one token, whose forms share a part. `Every cat` is one, as `Cats` is."""
    tokens: Vocabulary = {}
    for kind in kinds_for(hops):
        subjects = {"Every": f"Every {kind}", "Each": f"Each {kind}", "All": plural(kind).title()}
        for lead, words in subjects.items():
            tokens |= {words: ("stated", lead, kind), f" {words}": ("given", lead, kind)}
        tokens |= {f" a {kind}": ("one", kind), f" {plural(kind)}": ("many", kind)}
    return tokens


def essential_words(task: Task[Any], problem: Any) -> list[str]:
    """The words of a problem that must be in the vocabulary, for a model to read and solve it."""
    if isinstance(task, Gridworld):
        x, y = problem.x, problem.y
        return [name_of((x - 1, y - 1)), name_of((x + problem.width, y + problem.height))]
    if isinstance(task, ProntoQA):
        claims = (claim for rule in problem.theory.rules.values() for claim in rule)
        return [f" a {claim.word.lower()}" for claim in claims if claim.is_kind]
    return []
