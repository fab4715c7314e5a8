"""`probe.jsonl`, `plan.jsonl` and `summary.json` of `secot probe`."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import NonNegativeInt

from secot.files import Row, read_rows
from secot.records.base import Number, Record, StoredRecord
from secot.records.evaluation import Sizes
from secot.records.origin import Origin
from secot.records.rate import Rate
from secot.traces.format import TraceFormat

PROBED = "probe.jsonl"


class Surprisal(Record):
    """Of a problem's guidance, in nats. The lists have an entry for each step."""

    i_eff: float
    i_eff_per_token: float
    i_eff_steps: list[float]
    tokens_steps: list[int]
    i_eff_legal: float | None
    i_eff_legal_steps: list[float] | None
    i_eff_wrong: float
    tokens: list[tuple[str, float]]


class Stage(Record):
    """Rollouts that were given some steps of guidance."""

    guidance_steps: int
    temperature: Number
    hit: Rate
    solved: Rate
    cut_off: int
    hit_steps: list[int]
    i_eff: float | None = None
    """At this temperature, in a sweep."""


class Estimate(Record):
    """Of a rare event's probability, by splitting."""

    estimate: float
    low: float
    high: float


class Guidance(Record):
    in_reach: bool
    guidance_steps: NonNegativeInt | None = None
    """The fewest that gave a success."""
    curriculum: list[NonNegativeInt]
    viable: bool | None = None


class ProbedProblem(Record):
    spread = ("surprisal",)

    id: str
    split: str
    problem: Row
    plan: Guidance
    steps: int
    surprisal: Surprisal
    distances: list[Number | None]
    spectral_gap: float | None
    stages: list[Stage]
    sweep: list[Stage]
    rare: Estimate | None


def read_probed(folder: Path) -> Iterator[ProbedProblem]:
    return (ProbedProblem.of(row, where) for where, row in read_rows(folder / PROBED))


class Means(Record):
    i_eff: float
    i_eff_per_token: float
    i_eff_legal: float | None
    i_eff_wrong: float
    spectral_gap: float | None


class AtTemperature(Record):
    temperature: Number
    i_eff: float
    hit: Rate


class Predictor(Record):
    held_out_loss: float
    over_i_eff: tuple[float, float]
    """The interval of its loss minus I_eff's."""


class Fit(Record):
    points: int
    intercept: float
    slope: float
    threshold_nats: float | None
    predictors: dict[str, Predictor]


class ProbeSummary(StoredRecord):
    file_name = "summary.json"
    spread = ("origin", "sizes")

    name: str
    origin: Origin
    sizes: Sizes
    guidance_format: TraceFormat
    engine: str
    rollouts: int
    radius: Number
    max_new_tokens: int
    threshold: float
    count: int
    means: Means
    hit: Rate
    solved: Rate
    cut_off_share: float
    in_reach: Rate
    viable: Rate
    temperatures: list[AtTemperature]
    fit: Fit | None
