"""`secot data`: problems become checked traces, in one JSONL file per split.

A solver searches each problem (Algorithm 1 of the SES paper) or, where the moves cannot be listed,
a model proposes the branches beside the gold ones (Algorithm 2). Or the traces are the user's own.
Every trace must pass the task's checker, and no split's file appears until all splits are known
to share no problem.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from secot.data.card import dropped_text, origin_beside, refuse_leaks, write_card
from secot.data.examples import as_turns, training_examples
from secot.data.parts import Part
from secot.data.rows import RowMaker
from secot.data.settings import DataSettings, split_sizes
from secot.decoding.bootstrap import Bootstrapper
from secot.engines.opening import open_engine
from secot.engines.remembering import RememberingEngine
from secot.errors import UserError, printable
from secot.files import Row, file_hash
from secot.models.checkpoints import model_hash
from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint
from secot.progress import progress
from secot.records.data_card import DataCard, Proposals
from secot.records.folders import remove
from secot.records.origin import Origin, resolve
from secot.records.runs import Run, open_run
from secot.scratch import hook
from secot.stopping import stop_if_requested
from secot.tasks import read_problems, source_hashes
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat

__all__ = ["DataSettings", "build_data", "print_card"]

_ANSWERS = ".answers.jsonl"


def build_data(settings: DataSettings) -> Row:
    """Write the data set, and return its card."""
    recorded = origin_beside(settings.traces) if settings.traces else None
    origin, task = resolve(
        [recorded.problems_only() if recorded else None], settings.task, settings.task_options
    )
    trace_format, sizes = settings.resolve(task), split_sizes(settings, task)
    if settings.proposer and not trace_format.searches:
        raise UserError(f"proposer has no meaning for {trace_format.trace} traces; leave it out")
    origin = origin.but(
        format=None if settings.traces else trace_format,
        traces=settings.name,
        proposed=bool(settings.proposer),
        augmentations=hook.augmentations(task),
    )
    with open_run(settings.out, "data", settings, _input_hashes(settings, task)) as run:
        if run.finished:
            return _whole_card(run.folder).dump()
        # Workers load the task from the settings, and write where the run does.
        settings = settings.model_copy(
            update={"out": run.folder, "task_options": origin.task_options}
        )
        with _bootstrapping(settings, task, run) as bootstrapper:
            parts = write_splits(settings, task, sizes, bootstrapper)
        proposals = Proposals.of(bootstrapper.statistics()) if bootstrapper else None
        return finish_data_set(run, settings, origin, parts, proposals).dump()


def finish_data_set(
    run: Run,
    settings: DataSettings,
    origin: Origin,
    parts: dict[str, Part],
    proposals: Proposals | None = None,
) -> DataCard:
    """Write the card, and give each split's file its name."""
    card = DataCard(
        origin=origin,
        seed=settings.seed,
        tokenizer=settings.tokenizer,
        bootstrap=proposals,
        splits={split: part.tally.summary(part.file) for split, part in parts.items()},
    )
    write_card(run.folder, card)
    for part in parts.values():
        part.finish()
    run.temporary += [run.folder / _ANSWERS, *run.folder.glob(".*.part")]
    return card


def _whole_card(folder: Path) -> DataCard:
    card = DataCard.read(folder)
    for split in card.splits:
        if not (file := folder / f"{split}.jsonl").exists():
            raise UserError(f"{file} is missing; add --overwrite to build the data set again")
    return card


def _input_hashes(settings: DataSettings, task: Task[Any]) -> dict[str, str]:
    inputs = source_hashes(task, draws=not settings.file)
    if settings.problems:
        inputs["problems"] = file_hash(settings.problems)
    if settings.traces:
        inputs["traces"] = file_hash(settings.traces)
    if settings.proposer:
        inputs["proposer"] = model_hash(settings.proposer)
    return inputs


def write_splits(
    settings: DataSettings,
    task: Task[Any],
    sizes: dict[str, int | None],
    bootstrapper: Bootstrapper | None,
) -> dict[str, Part]:
    if bootstrapper:  # It replays the model's saved answers, and so counts its statistics anew.
        remove(*settings.out.glob(".*.part"))
    search = bootstrapper.trees if bootstrapper else None
    parts = {split: Part(settings.out, split) for split in sizes}
    try:
        for split, part in parts.items():
            with progress(split, sizes[split], done=part.rows) as bar:
                for chunk in RowMaker(settings, task, split).chunks(
                    sizes[split], part.rows, search
                ):
                    part.extend(chunk)
                    bar.update(len(chunk))
                    if not bootstrapper:
                        stop_if_requested(f"{part.rows:,} rows of {split}")
            if not part.tally.keys:
                kind = "correct traces" if settings.traces else "problems"
                raise UserError(f"{settings.file} holds no {kind}")
        refuse_leaks({split: part.tally for split, part in parts.items()})
    except UserError:
        remove(*settings.out.glob(".*.part"))  # The inputs must change, and so would the rows.
        raise
    return parts


@contextmanager
def _bootstrapping(
    settings: DataSettings, task: Task[Any], run: Run
) -> Iterator[Bootstrapper | None]:
    if not settings.proposer:
        yield None
        return
    codec = Codec.load(settings.proposer, settings.trust_remote_code)
    shots = [] if read_checkpoint(settings.proposer) else _worked_examples(settings, task)
    with open_engine(settings.proposer, settings) as opened:
        engine = RememberingEngine(opened, settings.out / _ANSWERS, save_seconds=0)
        trace_format = settings.resolve(task)
        yield Bootstrapper(engine, codec, task, trace_format, settings, shots, settings.seed)
    run.note(model_calls_in_last_attempt=engine.asked)


def _worked_examples(settings: DataSettings, task: Task[Any]) -> list[Message]:
    """They show a proposer the format. They only shape wrong branches, so none is held out."""
    if settings.problems:
        problems = [problem for _, problem in islice(read_problems(task, settings.problems), 2)]
    else:
        problems = training_examples(task, 2, settings.seed, ())
    direction = settings.resolve(task).search_direction
    return as_turns(task, problems, TraceFormat(trace="cot", direction=direction).resolve(task))


def print_card(card: Row) -> None:
    for name, split in DataCard.of(card).splits.items():
        dropped = f"; dropped as wrong: {dropped_text(split)}" if split.dropped else ""
        print(printable(f"{name}: {split.count:,} rows{dropped}"))
