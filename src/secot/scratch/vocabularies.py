"""Strings of a task that deserve one token each, with the parts whose embeddings sum to theirs."""

from itertools import product
from typing import Any

from secot.tasks.base import Task
from secot.tasks.game24 import Game24
from secot.tasks.gridworld.task import Gridworld
from secot.tasks.gridworld.world import name_of
from secot.tasks.prontoqa.generate import KINDS, KINDS_PER_HOP, NAMES, PROPERTIES
from secot.tasks.prontoqa.logic import plural
from secot.tasks.prontoqa.task import INSTRUCTION, QUERY_LEAD, ProntoQA

Vocabulary = dict[str, tuple[str, ...]]


def vocabulary_of(task: Task[Any]) -> Vocabulary:
    """Any other task gets only the tokens that are learned from its data."""
    if isinstance(task, Gridworld):
        return _cells(task.options.extent, task.options.prompt == "compact")
    if isinstance(task, ProntoQA):
        return _half_sentences(task.options.kinds, task.options.train_hops)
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


def _half_sentences(kinds: int, hops: int) -> Vocabulary:
    """A sentence is two tokens, such as `Every cat` and ` is a pet.` A word's forms share a part.

    To look a rule up is then to find its subject in the prompt, and copy the next token.
    """
    subjects: Vocabulary = {name: ("name", name) for name in NAMES}
    tokens: Vocabulary = {}
    for kind in KINDS[: max(kinds, KINDS_PER_HOP * hops)]:
        subjects |= {f"{lead} {kind}": (lead, kind) for lead in ("Every", "Each")}
        subjects[plural(kind).title()] = ("All", kind)
        tokens |= {f" is a {kind}.": ("is", kind), f" are {plural(kind)}.": ("are", kind)}
    for verb, word in product(("is", "are"), PROPERTIES):
        tokens[f" {verb} {word}."] = (verb, "so", word)
        tokens[f" {verb} not {word}."] = (verb, "not", word)
    for before, place in (("", "given"), (" ", "given"), ("\n", "stated")):
        tokens |= {before + subject: (place, *parts) for subject, parts in subjects.items()}
    steps = [f"\nStep {number}" for number in range(2, 2 * hops + 3)]
    return tokens | {phrase: (phrase,) for phrase in (QUERY_LEAD, INSTRUCTION, *steps)}


def essential_words(task: Task[Any], problem: Any) -> list[str]:
    """The words of a problem that must be in the vocabulary, for a model to read and solve it."""
    if isinstance(task, Gridworld):
        x, y = problem.x, problem.y
        return [name_of((x - 1, y - 1)), name_of((x + problem.width, y + problem.height))]
    if isinstance(task, ProntoQA):
        claims = (claim for rule in problem.theory.rules.values() for claim in rule)
        return [f"Every {claim.word.lower()}" for claim in claims if claim.is_kind]
    return []
