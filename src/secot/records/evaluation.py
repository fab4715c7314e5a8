"""`samples.jsonl` and `summary.json` of `secot eval` and `secot score`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

from secot.files import Row, read_rows
from secot.records.base import Number, Record, StoredRecord
from secot.records.checkpoint import Checkpoint, Training
from secot.records.origin import Origin, Ranges
from secot.records.rate import Rate
from secot.traces.audit import Mistake
from secot.traces.format import TraceFormat

SAMPLES = "samples.jsonl"
CUT_OFF = "cut off"

Subset = Literal["mix", "inside", "outside", "hardest"]
"""The test mix, its parts inside and outside the training range, and the largest problems."""
SUBSETS: tuple[Subset, ...] = get_args(Subset)


class Attempt(Record):
    completion: str
    correct: bool
    failure: str | None


class Cost(Record):
    """Of one problem, or the mean of many. None is unknown."""

    calls: Number | None = None
    prompt_tokens: Number | None = None
    completion_tokens: Number | None = None
    seconds: Number | None = None


class Conditions(Record):
    """What only the evaluation that made an answer could know. None is unknown."""

    in_mix: bool | None = None
    """False for a problem that was drawn from the split of the largest problems."""
    budget: int | None = None
    fits: bool | None = None
    """Whether the solver's trace would have had room."""
    seen_in_training: bool | None = None


class Sample(Record):
    spread = ("cost", "conditions")

    id: str
    split: str
    problem: Row
    completion: str
    correct: bool
    failure: str | None
    detail: str
    scores: dict[str, bool | float]
    mistake: Mistake | None
    features: dict[str, Number]
    cost: Cost = Cost()
    conditions: Conditions = Conditions()
    attempts: list[Attempt] = []
    """Every answer of a vote or of pass@k."""

    def dump(self) -> Row:
        """A reader of the file should find a row's own keys first."""
        values = self.model_dump(exclude=None if self.attempts else {"attempts"})
        return {key: values[key] for key in type(self).model_fields if key in values} | values


def read_samples(folder: Path) -> Iterator[Sample]:
    return (Sample.of(row, where) for where, row in read_rows(folder / SAMPLES))


class Hardest(Record):
    split: str
    features: dict[str, Number]


class Sizes(Record):
    """What a report must know of a task, so that it never has to import one."""

    axes: list[str]
    hardest: Hardest | None

    def subsets_of(self, sample: Sample, training_range: Ranges | None) -> list[Subset]:
        """A split of only the largest problems would skew the mix, so it counts apart."""
        features, hardest = sample.features, self.hardest
        largest = hardest is not None and hardest.features.items() <= features.items()
        in_mix = sample.conditions.in_mix
        if in_mix is None:
            in_mix = not (hardest and largest and sample.split == hardest.split)
        subsets: list[Subset] = ["mix"] if in_mix else []
        if in_mix and training_range:
            inside = all(low <= features[a] <= high for a, (low, high) in training_range.items())
            subsets.append("inside" if inside else "outside")
        return [*subsets, "hardest"] if largest else subsets

    @property
    def subset_names(self) -> dict[Subset, str]:
        hardest = self.hardest.split if self.hardest else "hardest"
        return dict(zip(SUBSETS, ("mix", "inside range", "outside range", hardest), strict=True))


class Budget(Record):
    asked: int
    least: int
    """The context can leave a problem less than was asked for."""


class Drafts(Record):
    checked: int
    accepted: int


class Decoding(Record):
    """None is what a chat endpoint does not tell."""

    engine: str
    context: int | None
    temperature: Number | None
    top_p: Number | None = 1
    repetition_penalty: Number | None = 1
    stop_ids: list[int] | None = None
    shots: int
    shots_format: TraceFormat | None = None
    search: dict[str, Any] = {}
    """The settings of Tree of Thoughts or of tree mode, if either was used."""
    chat_args: dict[str, Any] = {}
    draft: Drafts | None = None


class Procedure(Record):
    """How the answers came about."""

    name: str | None
    """The user's name for the method."""
    method: str | None = None
    """Ours, where we know the model."""
    metric: str
    max_new_tokens: int | None = None
    """The largest budget that applied."""
    budget: Budget | None = None
    model: str | None = None
    model_hash: str | None = None
    seed: int | None = None
    """For sampling and worked examples. The seed of training is the checkpoint's."""
    decoding: Decoding | None = None
    checkpoint: Checkpoint | None = None
    training: Training | None = None

    @property
    def budget_text(self) -> str | None:
        if not (most := self.max_new_tokens):
            return None
        least = self.budget.least if self.budget else most
        return f"{most:,}" if least == most else f"{least:,} to {most:,}"


class Unreadable(Record):
    row: int
    reason: str
    ending: str
    """The last characters of the reply."""


class Summary(StoredRecord):
    file_name = "summary.json"
    spread = ("overall", "origin", "sizes", "procedure")

    overall: Rate
    origin: Origin
    sizes: Sizes
    procedure: Procedure
    problems_hash: str
    distinct_problems: int | None = None
    figures: dict[Subset, Rate]
    """Success on each subset."""
    cut_off: Rate
    cannot_fit: int | None = None
    ceilings: dict[Subset | Literal["all"], float] = {}
    """What a model that wrote the solver's traces would score."""
    unparsable: Rate
    unreadable_examples: list[Unreadable] = []
    """Three, if more than 5% of the answers are unparsable."""
    wrong: Rate
    seen_in_training: int | None
    unseen: Rate
    scores: dict[str, dict[Subset, Rate]]
    pass_at: dict[str, Rate]
    failures: dict[str, int]
    mistakes: dict[str, int]
    cost: Cost
