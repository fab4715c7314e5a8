"""GSM8K. A step is one line of the solution; its alternatives have to come from a model."""

import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from secot.errors import UserError
from secot.files import Row, read_rows, stable_hash
from secot.search.tree import Branch
from secot.settings import Settings
from secot.tables import HubPath, hub_path, split_rows
from secot.tasks import parse_problem
from secot.tasks.arithmetic import evaluate
from secot.tasks.base import UNPARSABLE, Direction, Message, Task, Verdict, text_field, user
from secot.tasks.reading.numbers import NUMBER, number_mentions, read_number

VALIDATION_SIZE = 273

_DIGITS = re.compile(r"[0-9]+(?:\.[0-9]+|/[1-9][0-9]*)?|\.[0-9]+")
_MINUS = re.compile(r"\s*\$?-")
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

    @property
    def value(self) -> Fraction | None:
        """The result, if it is one number with at most a unit. A label is never guessed at."""
        mentions = number_mentions(self.result[:200])
        if len(mentions) != 1 or re.search(r"\b(?!boxed)[^\W\d]", self.result[: mentions[0].start]):
            return None
        return read_number(self.result, self.question)


class Options(Settings):
    source: str = "openai/gsm8k"
    """A Hub data set, or a folder with its train and test splits as JSONL or Parquet."""


class Gsm8k(Task[Problem]):
    """Answer a school arithmetic problem that is given in words."""

    Options = Options
    state_style = "path"
    answer_form = NUMBER
    branch_ranking = "confidence"
    axes = ("steps",)
    published: ClassVar = {"GRPO": 0.85, "SE-CoT": 0.824, "direct": 0.819, "zero-shot": 0.598}

    def parse(self, row: Row) -> Problem:
        answer = _answer_text(row)
        if "####" not in answer and row.get("solution"):
            answer = _with_working(answer, text_field(row, "solution"))
        problem = Problem(text_field(row, "question"), answer)
        if "\n" in problem.result or problem.value is None:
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

    def source_files(self) -> list[Path]:
        if (Path(self.options.source) / "train.jsonl").exists():
            return super().source_files()
        return [*self._split_files("train"), *self._split_files("test")]

    def _split_files(self, split: str) -> list[Path]:
        """Where a split stands in `source`. A folder may be laid out as the Hub's are."""
        source = Path(self.options.source).expanduser()
        if hub_path(source):
            return [source / split]
        for folder in (source, source / "main", source / "data"):
            for pattern in (f"{split}.jsonl", f"{split}.parquet", f"{split}-*.parquet"):
                if files := sorted(folder.glob(pattern)):
                    return files
        if source.exists():
            raise UserError(f"{source} is not a folder with {split}.jsonl or {split}.parquet")
        return []

    def _load(self, split: str) -> list[Problem]:
        if files := self._split_files(split):
            return [parse_problem(self, row, at) for file in files for at, row in read_rows(file)]
        source = self.options.source
        try:
            rows = split_rows(HubPath(source, None, ("main", split)))
        except UserError as error:
            raise UserError(
                f"{error}; set task_options.source to hf://datasets/OWNER/NAME[/CONFIG] or to a "
                "folder with train.jsonl and test.jsonl, or give --problems"
            ) from None
        return [
            parse_problem(self, row, f"{source}, {split} row {number}")
            for number, row in enumerate(rows, 1)
        ]

    def prompt(self, problem: Problem) -> list[Message]:
        return user(f"{problem.question}\nEnd with the number between <answer> and </answer>.")

    def check(self, problem: Problem, answer: str) -> Verdict:
        number = read_number(answer, problem.question)
        if number is None:
            return Verdict(UNPARSABLE, "the answer is not one number")
        if number != problem.value:
            return Verdict("wrong value", f"expected {problem.result}")
        return Verdict()

    def ballot(self, problem: Problem, answer: str) -> str:
        return str(read_number(answer, problem.question))

    def vote(self, answer: str) -> str:
        number = read_number(answer)
        return answer if number is None else str(number)

    def gold(self, problem: Problem, direction: Direction = "forward") -> Sequence[Branch]:
        lines = [*problem.lines, f"The answer is {problem.result}."]
        path = [Branch(line, "\n".join(lines[: i + 1])) for i, line in enumerate(lines)]
        return [*path[:-1], path[-1]._replace(status="goal")]

    def has_working(self, problem: Problem) -> bool:
        return bool(problem.lines)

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


def _answer_text(row: Row) -> str:
    """Tables keep a column of answers as integers, floats or decimals."""
    if type(row["answer"]) not in (int, float, Decimal):
        return text_field(row, "answer")
    return format(Decimal(str(row["answer"])), "f").removesuffix(".0")


def _with_working(answer: str, solution: str) -> str:
    """A bare answer and the working from its own column, in OpenAI's form."""
    working, marked, result = solution.rpartition("####")
    if marked and read_number(result) != read_number(answer):
        raise ValueError(f"the solution ends in {result.strip()!r:.40}, not in {answer!r:.40}")
    return f"{(working if marked else solution).strip()}\n#### {answer}"


def _result(state: str) -> Fraction | None:
    """The first number after the last equals sign of a state's last line."""
    _, equals, after = state.rpartition("\n")[2].rpartition("=")
    match = _DIGITS.search(after[:200].replace(",", "")) if equals else None
    if not match:
        return None
    return -Fraction(match[0]) if _MINUS.match(after) else Fraction(match[0])


def _numbers(text: str) -> list[Fraction]:
    return sorted(map(Fraction, re.findall(r"[0-9]{0,99}\.?[0-9]{1,99}", text)))
