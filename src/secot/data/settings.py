"""The settings of `secot data`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from secot.data.splits import check_count
from secot.decoding.bootstrap import BootstrapSettings
from secot.errors import UserError
from secot.records.runs import RunSettings
from secot.tasks.base import Task
from secot.traces.format import TraceFormat


class DataSettings(RunSettings, BootstrapSettings, TraceFormat):
    """Build a data set of traces."""

    task: str
    """gridworld, game24, gsm8k, prontoqa, or my_package.module:MyTask."""
    out: Path
    """The folder to write."""
    task_options: dict[str, Any] = Field(default={})
    """The task's own options, as in --task_options.family scatter."""
    problems: Path | None = None
    """Write traces for all the problems in this file, in order, as one split."""
    traces: Path | None = None
    """Your own traces, as rows with `problem` and `completion`. Each is checked."""
    name: str | None = Field(default=None, min_length=1)
    """What reports call those traces."""
    wrong: Literal["refuse", "drop"] = "refuse"
    """What to do with one of them that fails the check. The card counts dropped ones."""
    count: int | None = Field(default=None, ge=1)
    """Draw this many problems, as one split."""
    split: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """The name of that one split (default: train)."""
    sizes: dict[str, int] = Field(default={})
    """Rows per split, in place of the task's defaults; 0 leaves a split out."""
    seed: int = 0
    tokenizer: str | None = None
    """A model whose token counts the data card should give."""
    workers: int | None = Field(default=None, ge=1)
    """Processes (default: one per core). The output does not depend on it."""

    free_on_resume = frozenset(
        {"workers", "problems", "traces", "proposer", *BootstrapSettings.speed_settings}
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.problems, self.traces, self.count, self.sizes))) > 1:
            raise ValueError("give only one of problems, traces, count and sizes")
        if bool(self.traces) != bool(self.name):
            raise ValueError("traces and name go together: the name is what reports call them")
        if self.traces and self.proposer:
            raise ValueError("a proposer writes traces, so it cannot go with traces of your own")
        if self.sizes and self.split:
            raise ValueError("split names a single split, so it cannot go with sizes")
        return self

    @property
    def file(self) -> Path | None:
        """That of the rows, unless problems are drawn."""
        return self.problems or self.traces

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.proposer:
            keys = [key for key in BootstrapSettings.model_fields if key != "trust_remote_code"]
            unused |= dict.fromkeys(keys, "without a proposer")
        if self.traces:
            return unused | dict.fromkeys(TraceFormat.model_fields, "on traces of your own")
        return unused | {"wrong": "without traces of your own"}


def split_sizes(settings: DataSettings, task: Task[Any]) -> dict[str, int | None]:
    split = settings.split or "train"
    if settings.file:
        return {split: None}
    if settings.count or settings.split:
        sizes = {split: settings.count or task.split_sizes().get(split, 0)}
    else:
        sizes = task.split_sizes() | settings.sizes
    for name, size in sizes.items():
        check_count(task, name, size)
    if not any(sizes.values()):
        raise UserError("sizes: every split is empty")
    return {name: size for name, size in sizes.items() if size}
