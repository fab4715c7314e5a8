"""What a task must know, and what it may. `docs/tasks.md` shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from secot.errors import UserError
from secot.files import Row, read_rows
from secot.search.breadth_first import breadth_first
from secot.search.tree import Branch, Space
from secot.settings import Settings
from secot.tables import hub_path
from secot.tasks.reading.final import AnswerForm, final_answer

P = TypeVar("P")
Message = dict[str, str]
Direction = Literal["forward", "backward"]

StateStyle = Literal["shown", "hidden", "action", "path"]
"""How a trace tells the state after an action: written below it, left to the reader (except in
tree mode), the same text as the action, or all the actions so far."""

UNPARSABLE = "unparsable"
MAX_ANSWER_CHARS = 1_000_000


class Verdict(NamedTuple):
    """`Verdict()` is a correct answer, and `Verdict("why")` a wrong one, which is falsy."""

    failure: str | None = None
    """Why the answer is not correct, in a few fixed words; None if it is."""
    detail: str = ""
    step: int | None = None
    """Where the answer first goes wrong, counted from 1, and the state that it is then in."""
    state: str | None = None

    @property
    def correct(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.correct


@dataclass(frozen=True)
class Picture:
    """A problem as a table of cells, top row first, each a state and what stands on it:
    "open", "wall", "pit", "start", "goal", or "path" where the answer passes."""

    rows: Sequence[Sequence[tuple[str, str]]]


class Task(ABC, Generic[P]):
    Options: ClassVar[type[Settings]] = Settings
    """The keys of `task_options`."""

    state_style: StateStyle = "shown"
    state_noun: ClassVar[str] = "state"
    directions: ClassVar[tuple[Direction, ...]] = ("forward",)
    """The ways it can be searched. SE-CoT takes the first by default."""
    backtracks: ClassVar[bool] = False
    """Whether SE-CoT retraces the path after the search, by default."""
    search_width: ClassVar[int | None] = None
    """A cap on branches and frontier, where the whole search is too long to write."""

    answer_form: ClassVar[AnswerForm | None] = None
    """How to know an answer outside an `<answer>` block. Without it, only a block counts."""

    branch_ranking: ClassVar[Literal["likelihood", "confidence"]] = "likelihood"
    """What RAP combines with a step's usefulness, when it orders proposed branches."""
    reversible: ClassVar[bool] = False
    """Whether every move can be undone, so that a policy has a spectral gap."""

    axes: ClassVar[tuple[str, ...]] = ()
    """The one or two features along which test problems outgrow training problems."""

    generator_version: ClassVar[int] = 1
    """Raise it when `draw` changes, so that no run resumes on other problems than it began with."""

    published: ClassVar[Mapping[str, float]] = {}
    """The SES paper's success rates with Llama-3-8B. Reports show them apart from ours."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self.options: Any = self.Options.of(options or {}, "task_options")

    # Problems

    @abstractmethod
    def parse(self, row: Row) -> P:
        """The problem in a row; `ValueError` or `KeyError` if it is malformed or unsolvable."""

    @abstractmethod
    def dump(self, problem: P) -> Row:
        """The row that `parse` reads back."""

    def read(self, path: Path) -> Iterator[tuple[str, Row]]:
        """The rows of a file of problems, each with its place."""
        return read_rows(path)

    def source_files(self) -> list[Path]:
        """What the `source` option names. A run records their hashes."""
        source = Path(getattr(self.options, "source", None) or "\0")
        files = sorted(source.glob("*.jsonl")) if source.is_dir() else [source]
        return [path for path in files if path.is_file() or hub_path(path)]

    def content(self, problem: P) -> object:
        """A JSON value that is equal for problems that must not stand in two splits."""
        return self.dump(problem)

    def features(self, problem: P) -> dict[str, float]:
        return {}

    # Splits

    def split_sizes(self) -> dict[str, int]:
        return {"train": 10_000, "validation": 200, "test": 1_000}

    def pool(self, split: str) -> Sequence[P] | None:
        """All of a split's problems, if they are a fixed list. Otherwise they are drawn."""
        return None

    def draw(self, split: str, random: Random) -> Iterator[P]:
        """Random problems of one random size. The first that belongs to `split` is taken."""
        raise UserError("this task cannot make problems of its own; give --problems")

    def draw_of_size(self, size: int, random: Random) -> Iterator[P]:
        """For self-training: problems whose largest axis is `size`. Any others are passed over, so
        this default is right for every task, and only slower than it need be."""
        return self.draw("test", random)

    def capacity(self, split: str) -> float:
        """An upper bound on the number of different problems that `draw` can give."""
        return float("inf")

    def training_range(self) -> dict[str, tuple[float, float]]:
        """Each axis's range in the default training split."""
        return {}

    def hardest(self) -> tuple[str, dict[str, float]] | None:
        """The split that holds only the largest problems, and the features that define them."""
        return None

    # Prompts and verdicts

    @abstractmethod
    def prompt(self, problem: P) -> list[Message]: ...

    def augmentations(self) -> list[str]:
        """How training problems depart from test problems, a sentence each. Reports show them."""
        return []

    @abstractmethod
    def check(self, problem: P, answer: str) -> Verdict:
        """Replay an answer against the problem. Never execute it."""

    def find_answer(self, completion: str) -> str | None:
        """The text that a reply gives as its final answer: see `secot.tasks.reading.final`."""
        return final_answer(completion, self.answer_form)

    def other_scores(self, problem: P, answer: str, actions: Sequence[str]) -> dict[str, bool]:
        """Metrics besides `correct`, from the answer and the actions that the trace lists."""
        return {}

    def ballot(self, problem: P, answer: str) -> str:
        """`vote`, for a task whose answers are read in the light of the question."""
        return self.vote(answer)

    def vote(self, answer: str) -> str:
        """The form in which equal answers count together, for self-consistency."""
        return " ".join(answer.lower().split())

    # Search

    def space(self, problem: P, direction: Direction = "forward") -> Space | None:
        """None where the moves cannot be listed, and a model has to propose them."""
        return None

    def gold(self, problem: P, direction: Direction = "forward") -> Sequence[Branch]:
        """One correct path from the root to the goal."""
        space = self.space(problem, direction)
        if space is None:
            raise NotImplementedError("a task needs `space` or `gold`")
        tree = breadth_first(space)
        if tree is None:
            raise UserError("the problem has no solution")
        return tree.path

    def has_working(self, problem: P) -> bool:
        """Whether `gold` has steps to teach. A file of problems may give only their answers."""
        return True

    def read_answer(self, actions: Sequence[str], direction: Direction) -> str:
        """The answer that a path spells. It is not given the problem, so it cannot mend a path."""
        return " ".join(actions if direction == "forward" else actions[::-1])

    def meaning(self, action: str) -> str:
        """Equal for actions that differ only in spelling."""
        return " ".join(action.lower().split())

    def step_mistake(self, action: str) -> Verdict:
        """What is wrong with an action taken by itself, such as its arithmetic."""
        return Verdict()

    def state_distance(self, state: str, other: str) -> float:
        """How far apart two states are, for the radius of a hit."""
        return 0 if self.meaning(state) == self.meaning(other) else float("inf")

    # Display

    def picture(self, problem: P, answer: str = "") -> Picture | None:
        return None


def user(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]


def text_field(row: Row, key: str, limit: int = 100_000) -> str:
    value = row[key]
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{key} must be text, not {value!r:.40}")
    if len(value) > limit:
        raise ValueError(f"{key} may have at most {limit:,} characters")
    return value.replace("\r\n", "\n").strip()
