"""ProntoQA as a task. Every label is derived by our prover before it is accepted."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import ClassVar

from pydantic import Field

from secot.files import Row
from secot.settings import Settings
from secot.tasks.base import UNPARSABLE, Direction, Message, Task, Verdict, text_field, user
from secot.tasks.prontoqa.generate import KINDS, MAX_HOPS, random_problem
from secot.tasks.prontoqa.logic import Theory, sentences
from secot.tasks.prontoqa.proofs import proof_steps
from secot.tasks.reading.truth import TRUTH, read_truth

QUERY_LEAD = "\nTrue or false:"
INSTRUCTION = "\nEnd with true or false between <answer> and </answer>."


@dataclass(frozen=True)
class Problem:
    question: str
    statement: str
    label: bool
    theory: Theory


class Options(Settings):
    train_hops: int = Field(default=5, ge=1, le=MAX_HOPS)
    """Training and validation proofs have 1 to this many hops."""
    test_hops: int = Field(default=10, ge=1, le=MAX_HOPS)
    kinds: int = Field(default=40, ge=1, le=len(KINDS))
    """Problems draw on this many made-up kinds, or on four for each hop if that is more."""
    train_denials: float = Field(default=0.5, ge=0, le=1)
    """The share of training queries that say "not". At a half, the label is the parity of two
    signs, neither of which predicts it alone, and a model from scratch is slow to learn it."""
    distractors: int = Field(default=0, ge=0)
    """Half the training problems also list up to this many rules, about kinds that they leave
    unused. These change no trace, and give a short proof the prompt of a long one."""


class ProntoQA(Task[Problem]):
    """Decide whether a claim follows from rules about made-up things."""

    Options = Options
    answer_form = TRUTH
    state_style = "action"
    axes = ("hops",)
    generator_version = 2
    published: ClassVar = {"SE-CoT": 1.0, "ToT": 1.0, "zero-shot": 0.8}

    def read(self, path: Path) -> Iterator[tuple[str, Row]]:
        """The generator's JSON gives its test examples; the in-context ones are not problems."""
        for where, row in super().read(path):
            if row and all(isinstance(e, dict) and "test_example" in e for e in row.values()):
                yield from ((f"{path}, {key}", e["test_example"]) for key, e in row.items())
            else:
                yield where, row

    def parse(self, row: Row) -> Problem:
        keys = ("context", "question") if "context" in row else ("question", "query")
        question, query = (text_field(row, key) for key in keys)
        statement = re.sub(r"(?is)^.*true or false[:?]\s*", "", query)
        label = _label(_chosen_option(row))
        if label is None:
            raise ValueError(f"the answer must be True or False, not {row['answer']!r:.40}")
        theory = Theory(question, statement)
        derived = theory.conclusions()
        if len(derived) != 1:
            state = "both true and false" if derived else "neither true nor false"
            raise ValueError(f"the rules make {statement!r} {state}")
        if derived != {f"The answer is {str(label).lower()}."}:
            raise ValueError(f"the answer is given as {label}, but the rules prove {not label}")
        return Problem(question, statement, label, theory)

    def dump(self, problem: Problem) -> Row:
        query = f"True or false: {problem.statement}"
        return {"question": problem.question, "query": query, "answer": str(problem.label)}

    def content(self, problem: Problem) -> object:
        """The logic alone: wording, order and the sign of the query do not make a new problem."""
        theory = problem.theory
        rules = sorted(str(rule).lower() for rule in theory.rules.values())
        return rules, sorted(s.partition(" is ")[2] for s in theory.given), theory.asked.word

    def features(self, problem: Problem) -> dict[str, float]:
        hops = sum(branch.state in problem.theory.rules for branch in self.gold(problem))
        return {"hops": hops, "sentences": len(sentences(problem.question))}

    def split_sizes(self) -> dict[str, int]:
        return super().split_sizes() | {self.hardest()[0]: 200}

    def draw(self, split: str, random: Random) -> Iterator[Problem]:
        most = (
            self.options.train_hops if split in ("train", "validation") else self.options.test_hops
        )
        hops = most if split == self.hardest()[0] else random.randint(1, most)
        options = self.options
        aids = (options.train_denials, options.distractors) if split == "train" else ()
        while True:
            yield self.parse(random_problem(hops, random, options.kinds, *aids))

    def augmentations(self) -> list[str]:
        declared = []
        if (denials := self.options.train_denials) != 0.5:
            declared.append(f'{denials:.0%} of training queries say "not", against half in tests')
        if most := self.options.distractors:
            declared.append(f"half the training problems list up to {most} unrelated rules")
        return declared

    def training_range(self) -> dict[str, tuple[float, float]]:
        return {"hops": (1, self.options.train_hops)}

    def hardest(self) -> tuple[str, dict[str, float]]:
        return f"{self.options.test_hops}-hops", {"hops": self.options.test_hops}

    def prompt(self, problem: Problem) -> list[Message]:
        return user(f"{problem.question}{QUERY_LEAD} {problem.statement}{INSTRUCTION}")

    def check(self, problem: Problem, answer: str) -> Verdict:
        label = read_truth(answer)
        if label is None:
            return Verdict(UNPARSABLE, "the answer is neither true nor false")
        return Verdict() if label == problem.label else Verdict("wrong label")

    def other_scores(
        self, problem: Problem, answer: str, actions: Sequence[str]
    ) -> dict[str, bool]:
        is_right = read_truth(answer) == problem.label
        return {"proof": is_right and problem.theory.proves(proof_steps(actions))}

    def vote(self, answer: str) -> str:
        return str(read_truth(answer))

    def space(self, problem: Problem, direction: Direction = "forward") -> Theory:
        return problem.theory

    def read_answer(self, actions: Sequence[str], direction: Direction) -> str:
        return actions[-1].removeprefix("The answer is ").rstrip(".")

    def meaning(self, action: str) -> str:
        """`Every cat is a feline.` and `Cats are felines.` are one rule."""
        rule = _NO_THEORY.parse_rule(" ".join(action.split()).rstrip(".") + ".")
        return str(rule).lower() if rule else super().meaning(action).rstrip(".")


_NO_THEORY = Theory("", "It is so.")


def _label(text: str) -> bool | None:
    return {"true": True, "false": False}.get(text.strip().rstrip(".").lower())


def _chosen_option(row: Row) -> str:
    """Logic-LM answers with the letter of an option, such as `A) True`."""
    answer = str(row["answer"])
    for option in row.get("options") or []:
        letter, _, text = str(option).partition(")")
        if letter == answer:
            return text
    return answer
