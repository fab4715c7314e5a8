"""A model with its task, trace format and problems: what `eval` and `probe` both start from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from secot.data.examples import as_turns, training_examples
from secot.data.splits import check_count, split_problems
from secot.engines.settings import EngineSettings
from secot.errors import UserError
from secot.evaluation.samples import Item
from secot.files import file_hash
from secot.models.checkpoints import config_file, model_hash
from secot.models.codec import Codec, Ids
from secot.models.provenance import read_checkpoint
from secot.records.checkpoint import Checkpoint
from secot.records.origin import Origin, resolve
from secot.records.runs import RunSettings
from secot.scratch import hook
from secot.tasks import content_key, read_problems, source_hashes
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

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.sizes:
            unused["splits"] = "beside sizes"
        if self.sizes and not self.problems:
            unused["count"] = "beside sizes"
        if self.problems and not (self.splits or self.sizes):
            unused["problem_seed"] = "on the problems of a file"
        return unused


@dataclass
class Questions:
    """What a model is asked, as text."""

    origin: Origin
    task: Task[Any]
    checkpoint: Checkpoint | None
    """None unless secot trained the model on this task."""
    trace_format: TraceFormat
    """Of worked examples and guidance."""
    items: list[Item]
    examples: list[Message]
    shots: int
    inputs: dict[str, str]


def questions_for(
    settings: SetupSettings,
    checkpoint: Checkpoint | None,
    splits: list[str] | None,
    untrained_shots: int,
    given: Sequence[Item] = (),
) -> Questions:
    """`splits` are the defaults; None stands for the test mix and the hardest split.

    Problems that are `given` take the place of all others, in a run that records no inputs.
    """
    recorded = checkpoint.origin if checkpoint else None
    origin, task = resolve([recorded], settings.task, settings.task_options, settings.model)
    if not (recorded and recorded.is_for(origin.task)):
        checkpoint = None
    trace_format = origin.steps_format(task, settings.trace)
    items = list(given) or _items(settings, task, splits)

    knows_format = checkpoint and not origin.traces
    shots = (0 if knows_format else untrained_shots) if settings.shots is None else settings.shots
    keys = {content_key(task, item.problem) for item in items} if shots else ()
    examples = as_turns(task, training_examples(task, shots, settings.seed, keys), trace_format)

    draws = bool(shots or (not given and any(drawn_sizes(settings, task, splits).values())))
    inputs = {} if given else source_hashes(task, draws)
    if settings.problems:
        inputs["problems"] = file_hash(settings.problems)
    return Questions(origin, task, checkpoint, trace_format, items, examples, shots, inputs)


@dataclass
class Setup(Questions):
    """The questions, for a model whose files we have."""

    codec: Codec

    @classmethod
    def of(
        cls,
        settings: SetupSettings,
        splits: list[str] | None,
        untrained_shots: int,
        given: Sequence[Item] = (),
    ) -> Self:
        config_file(settings.model)
        checkpoint = read_checkpoint(settings.model)
        asked = questions_for(settings, checkpoint, splits, untrained_shots, given)
        codec = Codec.load(settings.model, settings.trust_remote_code)
        refuse_unrepresentable(asked.items, asked.task, codec, asked.checkpoint)
        if not given:
            asked.inputs["model"] = model_hash(settings.model)
        return cls(**vars(asked), codec=codec)

    def prompt_ids(self, problem: Any) -> Ids:
        return self.codec.prompt_ids([*self.examples, *self.task.prompt(problem)])


def refuse_unrepresentable(
    items: Sequence[Item], task: Task[Any], codec: Codec, checkpoint: Checkpoint | None
) -> None:
    """A problem that a model has no tokens for would be scored as its failure."""
    needs_own_tokens = checkpoint and checkpoint.origin.from_scratch and not checkpoint.spells_out
    for item in items:
        word = _unknown_text(codec, task.prompt(item.problem))
        if not word and needs_own_tokens:
            word = hook.missing_token(task, item.problem, codec)
        if word:
            raise UserError(
                f"the model has no token for {word!r} in the problem {item.id}, so it cannot "
                "represent it; leave such problems out, or train a model whose tokens cover them"
            )


def _unknown_text(codec: Codec, prompt: Sequence[Message]) -> str | None:
    """What a tokenizer without byte tokens would replace by its unknown token."""
    backend = codec.tokenizer.backend_tokenizer
    if not (unknown := getattr(backend.model, "unk_token", None) or codec.tokenizer.unk_token):
        return None
    text = "\n".join(message["content"] for message in prompt)
    encoding, unknown_id = (
        backend.encode(text, add_special_tokens=False),
        backend.token_to_id(unknown),
    )
    pieces = zip(encoding.ids, encoding.offsets, strict=True)
    lost = (text[start:end] for token, (start, end) in pieces if token == unknown_id)
    return next((piece for piece in lost if piece != unknown), None)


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
        in_mix = split not in (task.hardest() or ())[:1]
        items += [Item(f"{split}-{n}", split, pair[0], in_mix) for n, pair in enumerate(drawn)]
    if not items:
        raise UserError("sizes: every split is empty")
    return items
