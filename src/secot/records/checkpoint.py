"""`secot.json`: what a model learned. And how its training went, which `run.json` keeps."""

from typing import Any

from secot.records.base import Number, Record, StoredRecord
from secot.records.origin import Origin


class ValidationPoint(Record):
    step: int
    count: int
    rate: float
    low: float
    high: float
    engine: str | None = None
    shares: int = 1
    """The evaluations that the problems were divided among."""


class Checkpoint(StoredRecord):
    file_name = "secot.json"
    spread = ("origin",)

    origin: Origin
    method: str
    seed: int
    base_model: str | None = None
    """What this stage of training began with."""
    first_model: str | None = None
    """What the first stage began with."""
    recipe: str | None = None
    """A hash of the settings and data of every stage, without their seeds."""
    examples: int | None = None
    tokens: int | None = None
    dropped_by_size: dict[str, int] = {}
    """Rows that SFT left out for their length."""
    spells_out: bool = False
    """Whether a model from scratch met words in training that have no token of their own."""
    hard_problems: int | None = None
    longest_rollout: int | None = None
    validation_budget: dict[str, int] = {}
    """Settings of `secot eval` that suit the problems it was trained on."""
    step: int = 0
    snapshot: bool = False
    """Whether it is one of the candidates in `steps/`, and not the run's export."""
    validation: list[ValidationPoint] = []

    @property
    def is_its_start(self) -> bool:
        """Whether the starting weights were a candidate, and beat every step of training."""
        return bool(self.validation) and self.validation[0].step == self.step == 0


class Course(Record):
    """How a training run went."""

    steps: int
    examples_per_step: Number | None = None
    resumed_from: str | None = None
    seconds: float | None = None
    """Of training, over all attempts. Steps that were lost to a kill do not count."""
    seconds_in_last_attempt: float
    backend: str
    parameters: int
    parameters_on_rank_0: int
    compute_dtype: str
    peak_gpu_gib: float | None = None


class LogPoint(Record):
    step: int
    loss: float | None = None
    reward: float | None = None


class Training(Record):
    """The run that made a checkpoint, as an evaluation keeps it for the report."""

    command: str
    settings: dict[str, Any]
    course: Course
    curve: list[LogPoint]
    """The log, averaged down to at most 200 points."""
