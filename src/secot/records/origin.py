"""What a folder is about, and the one rule for what a command's settings may change in that.

1. The task is the one that the user names, or else the one that the folder records. A task of the
   user's own is imported only if it is named, so that no file alone can make us run code.
2. If the user names another task, nothing that the folder records applies.
3. The user's `task_options` replace the recorded ones, key by key.
4. All else is a fact about the past, such as the format that a model learned. Nothing changes it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import field_validator

from secot.errors import UserError
from secot.records.base import Number, Record
from secot.tasks import BUILT_IN, load_task
from secot.tasks.base import Task
from secot.traces.format import Trace, TraceFormat

Ranges = dict[str, tuple[Number, Number]]
"""The least and the greatest value on each axis of a task."""


class Origin(Record):
    task: str
    task_options: dict[str, Any] = {}
    format: TraceFormat | None = None
    """Of the traces that a data set holds or a model learned. None if secot wrote none."""
    traces: str | None = None
    """The user's label, if the traces are their own."""
    proposed: bool = False
    """Whether a model proposed the branches of those traces (Algorithm 2)."""
    augmentations: list[str] = []
    training_range: Ranges | None = None
    """Of the problems that a model was trained on, in all stages."""
    from_scratch: bool = False
    """Whether the model's first stage began with random weights."""
    round: int = 0
    """The rounds of self-training that a model has had, or will have had with this data set."""
    taught_range: Ranges | None = None
    """After such a round, the training range without the self-taught sizes."""

    @field_validator("task")
    @classmethod
    def _one_spelling(cls, name: str) -> str:
        return name.lower() if name.lower() in BUILT_IN else name

    @property
    def range_before_self_training(self) -> Ranges | None:
        return self.taught_range if self.round else self.training_range

    def is_for(self, task: str) -> bool:
        return self.task == self._one_spelling(task)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        return self.but(task_options={**self.task_options, **changes})

    def problems_only(self) -> "Origin":
        """For a command that takes a folder's problems, and none of its traces."""
        return Origin(task=self.task, task_options=self.task_options)

    def steps_format(self, task: Task[Any], asked: Trace | None = None) -> TraceFormat:
        """Of worked examples and guidance: the one asked for, else the learned one, else CoT."""
        if self.format and asked in (None, self.format.trace):
            return self.format.resolve(task)
        return TraceFormat(trace=asked or "cot").resolve(task)


class Resolved(NamedTuple):
    origin: Origin
    """With every option of the task spelt out."""
    task: Task[Any]


def resolve(
    recorded: Sequence[Origin | None],
    task: str | None,
    task_options: Mapping[str, Any] | None = None,
    source: object = "the input",
) -> Resolved:
    """Of several `recorded` origins, the first that is for the task applies."""
    known = [origin for origin in recorded if origin]
    name = task or _recorded_task(known, source)
    origin = next((each for each in known if each.is_for(name)), Origin(task=name))
    origin = origin.with_options(task_options or {})
    loaded = load_task(origin.task, origin.task_options)
    return Resolved(origin.with_options(loaded.options.model_dump(mode="json")), loaded)


def _recorded_task(known: Sequence[Origin], source: object) -> str:
    if not known:
        raise UserError(f"{source} was not trained by secot, so give --task")
    if (name := known[0].task) not in BUILT_IN:
        raise UserError(f"{source} is for the task {name}; add --task {name} to import it")
    return name
