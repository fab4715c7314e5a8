"""The settings of `secot round`."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from secot.engines.settings import EngineSettings
from secot.evaluation.settings import EvalSettings
from secot.files import Row
from secot.records.runs import RunSettings

ANSWERING = (
    *EngineSettings.model_fields,
    *("max_new_tokens", "budget_ratio", "block_tokens", "shots", "draft", "chunk", "save_minutes"),
)
"""The settings that mean what they do in `secot eval`."""


class RoundSettings(RunSettings, EngineSettings):
    """One round of self-training: measure a model's reach, sample there, and write a data set."""

    model: str
    """A checkpoint's folder, or a Hub model."""
    out: Path
    """The folder to write."""
    earlier: list[Path] = Field(default=[])
    """The folders of all earlier rounds, in order."""
    last: bool = False
    """Only measure the model, and choose the best of all rounds."""
    task: str | None = None
    """By default, the task that the checkpoint was trained on."""
    task_options: dict[str, Any] = Field(default={})
    """Changes to the options that the checkpoint was trained with."""
    problem_options: dict[str, Any] = Field(default={})
    """Changes to those, for drawing problems alone. The new model's tests do not inherit them."""
    problems: Path | None = None
    """A file of problems to train on, in place of the task's. An eighth is kept for validation."""
    hold_out_test_split: bool = True
    """Leave out those of its problems that the task's own test split could have."""
    held_out: list[Path] = Field(default=[])
    """Files of test problems, none of which is sampled or validated on."""
    largest: int | None = Field(default=None, ge=1)
    """The largest size to measure and sample (default: that of the task's test split)."""
    validation_count: int | None = Field(default=None, ge=1, le=100_000)
    """Validation problems of each size (default: 32, or 200 where there are no sizes)."""
    in_reach: float = Field(default=0.1, gt=0, le=1)
    """A size is within reach from this validation success on."""
    mastered: float = Field(default=0.95, gt=0, le=1)
    """From this success on, a size is no longer sampled."""
    count: int = Field(default=2000, ge=1, le=1_000_000)
    """Problems to sample answers to."""
    samples: int | None = Field(default=None, ge=1, le=4096)
    """For each problem (default: 4; tree mode decodes one answer, greedily)."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """Of the samples (default: 0.8). Validation is greedy."""
    replay: float = Field(default=1, ge=0)
    """Rows of earlier rounds to mix in, for each new row."""
    patience: int = Field(default=2, ge=1)
    """Stop after this many rounds in a row without a gain."""
    least_gain: float = Field(default=0.005, ge=0, le=1)
    """By how much the validation score must pass all earlier ones, to count as a gain."""
    seed: int = 0
    """For the problems, the samples and the mix. Validation problems are the same for all."""

    max_new_tokens: int | None = Field(default=None, ge=1)
    """The budget of one answer. This and the next six are as in `secot eval`."""
    budget_ratio: float | None = Field(default=None, ge=1)
    block_tokens: int = Field(default=1024, ge=1)
    shots: int | None = Field(default=None, ge=0, le=64)
    """Only the first round has worked examples, since they are the solver's traces."""
    draft: bool = True
    chunk: int = Field(default=512, ge=1)
    save_minutes: float = Field(default=5, ge=0)

    free_on_resume = frozenset(
        {"model", "earlier", "problems", "held_out", "draft", "chunk", "save_minutes"}
        | EngineSettings.speed_settings
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.in_reach >= self.mastered:
            raise ValueError("in_reach must be below mastered")
        if self.temperature == 0 and (self.samples or 1) > 1:
            raise ValueError("several samples need a temperature above 0")
        return self

    def unused(self) -> dict[str, str]:
        if self.problems:
            return super().unused() | {"problem_options": "on the problems of a file"}
        return super().unused() | {"hold_out_test_split": "without a file of problems"}

    def validation_each(self, has_sizes: bool) -> int:
        return self.validation_count or (32 if has_sizes else 200)

    def samples_each(self, tree_mode: bool) -> int:
        return self.samples or (1 if tree_mode or self.temperature == 0 else 4)

    def greedy(self) -> EvalSettings:
        """How validation problems are answered."""
        return self._answering({})

    def sampling(self, tree_mode: bool, seed: int) -> EvalSettings:
        """How the problems to train on are answered."""
        samples = self.samples_each(tree_mode)
        if self.temperature == 0 or (tree_mode and samples == 1 and self.temperature is None):
            return self.greedy()
        method = {"method": "pass@k", "samples": samples, "temperature": self.temperature}
        return self._answering(method | {"seed": seed})

    def _answering(self, method: Row) -> EvalSettings:
        keys = {*ANSWERING, "model", "out", "task", "task_options"}
        unused = [key for key in self.allow_unused if key in keys]
        return EvalSettings.of(self.model_dump(include=keys) | {"allow_unused": unused} | method)
