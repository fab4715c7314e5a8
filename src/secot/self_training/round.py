"""`secot round`: one round of self-training, after Lee et al. (arXiv 2502.01612).

    measure   greedy success on validation problems of each size
    sample    new problems of the sizes just within reach, and keep what the checker accepts
    mix       those with rows of earlier rounds, as a data set for `secot sft`

The model that is trained on that data set is measured by the next round. We depart from Lee et al.
in that the sizes follow the model and not a schedule, that the task's checker is the filter, and
that no solver's trace is trained on again. A study chains the rounds: see `study/cell.py`.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

from secot.data.build import finish_data_set, write_splits
from secot.data.settings import DataSettings
from secot.engines.opening import open_engine
from secot.errors import UserError
from secot.evaluation.samples import Item
from secot.evaluation.setup import Setup
from secot.files import Row, file_hash, read_rows, stable_hash, write_rows
from secot.models.checkpoints import config_file, model_hash
from secot.models.provenance import read_checkpoint, training_keys
from secot.records.origin import Origin, resolve
from secot.records.rounds import ACCEPTED, BEST, Rounds
from secot.records.run_record import read_run
from secot.records.runs import Run, open_run
from secot.scratch import hook
from secot.self_training import frontier
from secot.self_training.attempts import Attempts
from secot.self_training.problems import Problems
from secot.self_training.settings import RoundSettings
from secot.tasks import source_hashes

__all__ = ["RoundSettings", "print_round", "run_round"]

_OWN_TRACES = "self-taught"
"""What reports call the traces of a model that never learned one of our formats."""


def run_round(settings: RoundSettings) -> Row:
    """Write `rounds.json` and, unless self-training stops here, a data set. Return the former."""
    earlier = _rounds_that_ran(settings.earlier)
    before = Rounds.read(earlier[-1]) if earlier else None
    inputs = {f"round {n}": file_hash(f / Rounds.file_name) for n, f in enumerate(earlier, 1)}
    if before and before.stopped:  # No model was trained after it, so its choice stands.
        with open_run(settings.out, "round", settings, inputs) as run:
            if not run.finished:
                _link_best(run, settings, earlier[-1] / BEST)
                before.write(run.folder)
        return before.dump()

    config_file(settings.model)
    checkpoint = read_checkpoint(settings.model)
    recorded = checkpoint.origin if checkpoint else None
    origin, task = resolve([recorded], settings.task, settings.task_options, settings.model)
    if origin.round and settings.shots:
        settings = settings.model_copy(update={"shots": 0})
    files = filter(None, [settings.problems, *settings.held_out])
    inputs |= {f"file {n}": file_hash(file) for n, file in enumerate(files, 1)}
    inputs |= source_hashes(task, draws=not settings.problems) | {
        "model": model_hash(settings.model)
    }
    with open_run(settings.out, "round", settings, inputs) as run:
        if not run.finished:
            problems = Problems(task, settings, training_keys(settings.model) or ())
            if problems.left_out:
                print(
                    f"{problems.left_out:,} test problems of the file are left out", file=sys.stderr
                )
            validation = _validation(settings, problems)
            if before:
                _refuse_unrelated(before, origin, list(validation), earlier[-1])
            _measure_and_sample(run, settings, problems, validation, earlier)
        return Rounds.read(run.folder).dump()


def _rounds_that_ran(folders: Sequence[Path]) -> list[Path]:
    """Up to the one that stopped. A study names the folders of those after it too."""
    ran = []
    for folder in folders:
        read_run(folder, "round")
        ran.append(folder)
        rounds = Rounds.read(folder)
        if len(rounds.history) != len(ran):
            raise UserError(f"earlier must name every round once and in order, unlike {folder}")
        if rounds.stopped:
            break
    return ran


def _validation(settings: RoundSettings, problems: Problems) -> dict[int, list[Item]]:
    """By size. The very smallest problems can be so few that none belongs to validation."""
    count = settings.validation_each(bool(problems.axes))
    by_size = {size: problems.of_size(size, "validation", count, 0) for size in problems.sizes}
    if not any(by_size.values()):
        raise UserError("the task has too few different problems to hold some out for validation")
    return {size: items for size, items in by_size.items() if items}


def _refuse_unrelated(before: Rounds, origin: Origin, sizes: list[int], folder: Path) -> None:
    due = before.history[-1].number + 1
    if (origin.task, origin.round) != (before.origin.task, due):
        raise UserError(f"the model must be the one that was trained on {folder}, in round {due}")
    if sizes != before.sizes:
        raise UserError(f"{folder} has other sizes, so the rounds' scores could not be compared")


def _measure_and_sample(
    run: Run,
    settings: RoundSettings,
    problems: Problems,
    validation: dict[int, list[Item]],
    earlier: Sequence[Path],
) -> None:
    before = Rounds.read(earlier[-1]) if earlier else None
    setup = _checked_setup(settings, [item for items in validation.values() for item in items])
    work = run.folder / "work"
    run.temporary.append(work)
    seed = stable_hash(settings.seed, setup.origin.round) >> 1
    accepted: list[Row] = []
    with open_engine(settings.model, settings) as engine:
        work.mkdir(exist_ok=True)
        attempts = Attempts(settings, setup, engine, problems, validation, work)
        latest = attempts.measure(_model_hashes(run, settings.model))
        past = before.history if before else []
        if not (stopped := frontier.reason_to_stop([*past, latest], settings)):
            sizes = frontier.sizes_to_sample(latest.validation, settings, is_first=not past)
            accepted, sampling = attempts.sample(sizes, seed)
            replayed = _replayed(earlier, round(settings.replay * len(accepted)), seed)
            latest = latest.but(sampling=sampling.but(replayed=len(replayed)))
            stopped = None if accepted else "the checker accepted no sample"
    if accepted:
        write_rows(run.folder / ACCEPTED, accepted)
        _write_data_set(run, setup, [*accepted, *replayed], seed)
    rounds = Rounds(
        origin=setup.origin,
        axes=problems.axes,
        sizes=list(validation),
        recipe=before.recipe if before else _recipe(settings, setup),
        seed=settings.seed,
        history=[*past, latest],
        stopped=stopped,
    )
    is_best = rounds.best.number == latest.number
    _link_best(run, settings, config_file(settings.model).parent if is_best else earlier[-1] / BEST)
    rounds.write(run.folder)


def _checked_setup(settings: RoundSettings, validation: Sequence[Item]) -> Setup:
    """Refuse now what would fail only after the model has been measured."""
    setup = Setup.of(settings.greedy(), None, untrained_shots=0, given=validation)
    sampling = settings.sampling(setup.trace_format.tree_mode, seed=0)
    sampling.refuse_unsuited(setup.origin.format, setup.trace_format, setup.shots)
    return setup


def _model_hashes(run: Run, model: str) -> list[str]:
    by_files = [] if Path(model).is_dir() else [model_hash(str(config_file(model).parent))]
    return [run.record.inputs["model"], *by_files]


def _recipe(settings: RoundSettings, setup: Setup) -> str:
    own = {k: v for k, v in settings.deciding_values().items() if k not in ("seed", "last")}
    return f"{stable_hash(own, setup.checkpoint.recipe if setup.checkpoint else settings.model):x}"


def _replayed(earlier: Sequence[Path], most: int, seed: int) -> list[Row]:
    """An even choice among the rows that earlier rounds accepted."""

    def rows() -> Iterator[Row]:
        return (row for folder in earlier for _, row in read_rows(folder / ACCEPTED))

    total = sum(1 for _ in rows())
    chosen = set(Random(seed).sample(range(total), min(most, total)))
    return [row for place, row in enumerate(rows()) if place in chosen]


def _write_data_set(run: Run, setup: Setup, rows: list[Row], seed: int) -> None:
    """Each row is checked again, and gets the prompt that training rows of the task have."""
    Random(seed).shuffle(rows)
    write_rows(file := run.folder / "work" / "rows.jsonl", rows)
    learned = setup.origin
    origin, task = resolve([learned], learned.task, hook.options_for_own_samples(setup.task))
    origin = origin.but(
        traces=learned.traces or (None if learned.format else _OWN_TRACES),
        augmentations=hook.augmentations(task),
        training_range=None,
        taught_range=learned.range_before_self_training,
        from_scratch=False,
        round=learned.round + 1,
    )
    as_own_traces = {"traces": file, "name": _OWN_TRACES, "wrong": "drop", "workers": 1}
    place = {"task": origin.task, "task_options": origin.task_options, "out": run.folder}
    written_as = learned.steps_format(task).model_dump()
    data = DataSettings.of(as_own_traces | place | written_as | {"seed": seed})
    finish_data_set(run, data, origin, write_splits(data, task, {"train": None}, None))


def _link_best(run: Run, settings: RoundSettings, model: Path) -> None:
    """Relative to where the run ends up, so that a study's folder can be moved."""
    (link := run.folder / BEST).unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(model.resolve(), settings.out.resolve()))


def print_round(record: Row) -> None:
    rounds = Rounds.of(record)
    latest = rounds.history[-1]
    print(f"round {latest.number}: validation score {latest.score:.1%}")
    for each in latest.validation:
        print(f"  {f'size {each.size}' if rounds.axes else 'success'}: {each.success}")
    if sampling := latest.sampling:
        print(
            f"accepted samples for {sampling.accepted:,} of {sampling.problems:,} problems, and "
            f"mixed in {sampling.replayed:,} earlier rows"
        )
    if rounds.stopped:
        print(f"self-training stops, as {rounds.stopped}; the best is round {rounds.best.number}")
