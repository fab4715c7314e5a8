"""GSM8K. A step is one line of the solution; its alternatives have to come from a model."""

import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from secot.errors import UserError, one_line
from secot.files import Row, read_rows, stable_hash
from secot.search.tree import Branch
from secot.settings import Settings
from secot.tasks import parse_problem
from secot.tasks.arithmetic import evaluate
from secot.tasks.base import UNPARSABLE, Direction, Message, Task, Verdict, text_field, user

VALIDATION_SIZE = 273

_NUMBER = re.compile(
    r"(?P<sign>[-\u2212]?)\s?(?:\\?\$|[€£])?\s?(?P<late_sign>-?)"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+|/[1-9][0-9]*)?|\.[0-9]+)"
    r"(?:\s?%|(?:\s+[^\W\d]+){1,4})?\.?"
)
_SCALES = re.compile(r"(?i)\b(hundred|thousand|million|billion|dozen|half|k|not|or)\b")
_CALCULATION = re.compile(r"<<([^<>=]{1,400})=([^<>=]{1,400})>>")
_FINAL = re.compile(r"(?i)the answer is:? (.+?)\.?$")


class Problem(NamedTuple):
    question: str
    answer: str
    """The worked solution, which ends in `#### n`."""

    @property
    def lines(self) -> list[str]:
        solution = self.answer.rpartition("####")[0]
        return [line.strip() for line in solution.split("\n") if line.strip()]

    @property
    def result(self) -> str:
        return self.answer.rpartition("####")[2].strip()


class Options(Settings):
    source: str = "openai/gsm8k"
    """A Hub data set, or a folder with train.jsonl and test.jsonl."""


class Gsm8k(Task[Problem]):
    Options = Options
    state_style = "path"
    reward = "confidence"
    axes = ("steps",)
    published: ClassVar = {"GRPO": 0.85, "SE-CoT": 0.824, "direct": 0.819, "zero-shot": 0.598}

    def parse(self, row: Row) -> Problem:
        answer = str(row["answer"]) if type(row["answer"]) is int else text_field(row, "answer")
        problem = Problem(text_field(row, "question"), answer)
        if read_number(problem.result) is None:
            raise ValueError(f"the answer must end in `#### <number>`, not {problem.result!r:.40}")
        return problem

    def dump(self, problem: Problem) -> Row:
        return problem._asdict()

    def content(self, problem: Problem) -> object:
        return " ".join(problem.question.lower().split())

    def features(self, problem: Problem) -> dict[str, float]:
        return {"steps": len(problem.lines)}

    def split_sizes(self) -> dict[str, int]:
        return {split: len(pool) for split, pool in self._pools.items()}

    def pool(self, split: str) -> Sequence[Problem]:
        return self._pools[split]

    @cached_property
    def _pools(self) -> dict[str, list[Problem]]:
        train = sorted(self._load("train"), key=lambda problem: stable_hash(self.content(problem)))
        held = min(VALIDATION_SIZE, len(train) // 10)
        return {"train": train[held:], "validation": train[:held], "test": self._load("test")}

    def _load(self, split: str) -> list[Problem]:
        source = self.options.source
        if Path(source).exists():
            rows = list(read_rows(Path(source) / f"{split}.jsonl"))
        else:
            from datasets import load_dataset

            try:
                table = load_dataset(source, "main", split=split)
            except (OSError, ValueError) as error:
                raise UserError(
                    f"cannot load {source} ({one_line(error)}); set task_options.source to a "
                    "folder with train.jsonl and test.jsonl, or give --problems"
                ) from None
            rows = [(f"{source}, {split} row {n}", row) for n, row in enumerate(table, 1)]
        return [parse_problem(self, row, where) for where, row in rows]

    def prompt(self, problem: Problem) -> list[Message]:
        return user(f"{problem.question}\nEnd with the number between <answer> and </answer>.")

    def find_answer(self, completion: str) -> str | None:
        if (answer := super().find_answer(completion)) is not None:
            return answer
        if "####" in completion:
            return completion.rpartition("####")[2].strip().partition("\n")[0]
        last = completion.strip().rpartition("\n")[2].strip()
        return last[2:].strip() if last.startswith("A:") else None

    def check(self, problem: Problem, answer: str) -> Verdict:
        number = read_number(answer)
        if number is None:
            return Verdict(UNPARSABLE, "the answer is not one number")
        if number != read_number(problem.result):
            return Verdict("wrong value", f"expected {problem.result}")
        return Verdict()

    def vote(self, answer: str) -> str:
        number = read_number(answer)
        return answer if number is None else str(number)

    def gold(self, problem: Problem, direction: Direction = "forward") -> Sequence[Branch]:
        lines = [*problem.lines, f"The answer is {problem.result}."]
        path = [Branch(line, "\n".join(lines[: i + 1])) for i, line in enumerate(lines)]
        return [*path[:-1], path[-1]._replace(status="goal")]

    def read_answer(self, actions: Sequence[str], direction: Direction) -> str:
        final = _FINAL.search(actions[-1])
        return final[1] if final else actions[-1]

    def meaning(self, action: str) -> str:
        """Steps that compute the same values from the same numbers are one step."""
        if final := _FINAL.match(action):
            return f"answer {self.vote(final[1])}"
        sums = [(_numbers(m[1]), _numbers(m[2])) for m in _CALCULATION.finditer(action)]
        return str(sums) if sums else " ".join(re.findall(r"\w+", action.lower()))

    def step_mistake(self, action: str) -> Verdict:
        for match in _CALCULATION.finditer(action):
            try:
                value, stated = (evaluate(side, signs=True)[0] for side in match.groups())
            except ValueError:
                continue  # Not plain arithmetic, so there is nothing that we can check.
            except ZeroDivisionError:
                return Verdict("wrong arithmetic", f"{match[0]} divides by zero")
            # A decimal may be rounded in its last place; a whole number must be exact.
            places = len(match[2].partition(".")[2].strip())
            slack = max(Fraction(1, 10**places), abs(value) / 10**12) if places else 0
            if value != stated and not abs(value - stated) < slack:
                return Verdict("wrong arithmetic", f"{match[1].strip()} is {value}")
        return Verdict()

    def state_distance(self, state: str, other: str) -> float:
        """Zero if the last lines arrive at the same value, whatever their wording."""
        if (value := _result(other)) is not None:
            return 0 if _result(state) == value else float("inf")
        return super().state_distance(state.rpartition("\n")[2], other.rpartition("\n")[2])


def _result(state: str) -> Fraction | None:
    """The first number after the last equals sign of a state's last line."""
    _, equals, after = state.rpartition("\n")[2].rpartition("=")
    match = _NUMBER.search(after[:200]) if equals else None
    return Fraction(match["digits"].replace(",", "")) if match else None


def _numbers(text: str) -> list[Fraction]:
    return sorted(map(Fraction, re.findall(r"[0-9]{0,99}\.?[0-9]{1,99}", text)))


def read_number(text: str) -> Fraction | None:
    """One number, with its currency sign, thousands commas or unit: `$1,000.00`, `18 eggs`."""
    if len(text) > 200 or _SCALES.search(text):
        return None
    text = re.sub(r"^\$?\\boxed\{(.*)\}\$?$", r"\1", text.strip().strip("*"))
    if not (match := _NUMBER.fullmatch(text)):
        return None
    value = Fraction(match["digits"].replace(",", ""))
    return -value if match["sign"] or match["late_sign"] else value
