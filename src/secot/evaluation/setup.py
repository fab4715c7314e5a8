"""A model with its task, trace format and problems: what `eval` and `probe` both start from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from secot.data.examples import as_turns, training_examples
from secot.data.splits import check_count, split_problems
from secot.engines.settings import EngineSettings
from secot.errors import UserError
from secot.evaluation.samples import Item
from secot.files import Row, file_hash
from secot.models.checkpoints import model_hash
from secot.models.codec import Codec, Ids
from secot.models.provenance import read_record
from secot.records.runs import RunSettings
from secot.tasks import content_key, load_task, read_problems, recorded_task, source_hashes
from secot.tasks.base import Message, Task
from secot.traces.format import Trace, TraceFormat


class SetupSettings(RunSettings, EngineSettings):
    model: str
    """A checkpoint's folder, or a Hub model."""
    out: Path
    """The folder to write."""
    task: str | None = None
    """By default, the task that the checkpoint was trained on."""
    task_options: dict[str, Any] = Field(default={})
    """Changes to the options that the checkpoint was trained with."""
    problems: Path | None = None
    """A file of problems, in place of the task's own splits."""
    splits: list[str] = Field(default=[])
    """The task's splits to use. With problems, they are added to them."""
    count: int | None = Field(default=None, ge=1)
    """At most this many problems from the file and from each split."""
    sizes: dict[str, int] = Field(default={})
    """Problems per split, as in '{test: 200, 20x20: 50}', in place of splits and count."""
    trace: Trace | None = None
    """The format of worked examples and guidance (default: the checkpoint's, else cot)."""
    shots: int | None = Field(default=None, ge=0, le=64)
    """Worked examples from the training split, in the prompt."""
    seed: int = 0
    """For sampling."""
    problem_seed: int = 0
    """For drawing problems."""
    name: str | None = None
    """What a report calls this method. Runs of one name and different seeds are aggregated."""
    save_minutes: float = Field(default=5, ge=0)
    """While a chunk of problems is unfinished, save the model's answers this often."""

    free_on_resume = frozenset(
        {"model", "problems", "save_minutes", *EngineSettings.speed_settings}
    )


@dataclass
class Setup:
    task_name: str
    task: Task[Any]
    record: Row
    """Empty unless secot trained the model on this task."""
    trace_format: TraceFormat
    items: list[Item]
    codec: Codec
    examples: list[Message]
    shots: int
    inputs: dict[str, str]

    @classmethod
    def of(cls, settings: SetupSettings, splits: list[str] | None, untrained_shots: int) -> Self:
        """`splits` are the defaults; None stands for the test mix and the hardest split."""
        record = read_record(settings.model)
        if not record and not settings.task:
            raise UserError(f"{settings.model} was not trained by secot, so give --task")
        name = recorded_task(record.get("task", ""), settings.task, settings.model)
        record = record if record.get("task", "").lower() == name.lower() else {}
        task = load_task(name, record.get("task_options", {}) | settings.task_options)
        trace_format = TraceFormat.of(record.get("format") or {"trace": "cot"})
        if settings.trace and settings.trace != trace_format.trace:
            trace_format = TraceFormat(trace=settings.trace)
        trace_format = trace_format.resolve(task)
        items = _items(settings, task, splits)
        shots = (0 if record else untrained_shots) if settings.shots is None else settings.shots
        keys = {content_key(task, item.problem) for item in items} if shots else ()
        examples = as_turns(task, training_examples(task, shots, settings.seed, keys), trace_format)
        inputs = {"model": model_hash(settings.model), **source_hashes(task)}
        if settings.problems:
            inputs["problems"] = file_hash(settings.problems)
        codec = Codec.load(settings.model, settings.trust_remote_code)
        return cls(name, task, record, trace_format, items, codec, examples, shots, inputs)

    def prompt_ids(self, problem: Any) -> Ids:
        return self.codec.prompt_ids([*self.examples, *self.task.prompt(problem)])


def drawn_sizes(
    settings: SetupSettings, task: Task[Any], splits: list[str] | None
) -> dict[str, int]:
    """How many problems come from each of the task's own splits."""
    if settings.problems:
        splits = []
    elif splits is None:
        splits = ["test", *(task.hardest() or ())[:1]]
    sizes = dict(settings.sizes)
    for split in [] if sizes else settings.splits or splits:
        check_count(task, split, 0)
        pool = task.pool(split)
        most = task.capacity(split) if pool is None else len(pool)
        sizes[split] = int(min(settings.count or task.split_sizes()[split], most))
    for split, size in sizes.items():
        check_count(task, split, size)
    return sizes


def _items(settings: SetupSettings, task: Task[Any], splits: list[str] | None) -> list[Item]:
    items = []
    if settings.problems:
        split = settings.problems.stem
        for index, (row, problem) in enumerate(read_problems(task, settings.problems)):
            items.append(Item(str(row.get("id", f"{split}-{index}")), split, problem))
        items = items[: settings.count]
    for split, size in drawn_sizes(settings, task, splits).items():
        drawn = split_problems(task, split, settings.problem_seed, range(size))
        items += [Item(f"{split}-{index}", split, pair[0]) for index, pair in enumerate(drawn)]
    if not items:
        raise UserError("sizes: every split is empty")
    return items
