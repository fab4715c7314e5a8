"""A new checkpoint's record: what this stage trains on, joined with what earlier stages did."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from secot.files import stable_hash, write_rows
from secot.models.codec import Codec
from secot.models.provenance import TRAINING_KEYS, read_checkpoint, training_keys
from secot.records.checkpoint import Checkpoint
from secot.records.origin import Origin, Ranges
from secot.scratch import hook
from secot.tasks.base import Task
from secot.training.corpus import Coverage
from secot.training.settings import TrainingSettings

VALIDATION = "validation.jsonl"


def begin_checkpoint(
    settings: TrainingSettings,
    method: str,
    origin: Origin,
    coverage: Coverage,
    validation: Sequence[Any],
) -> Checkpoint:
    """It also stores the validation problems, and the keys of all that the model is trained on."""
    base, start = settings.model_name_or_path, settings.start
    earlier = read_checkpoint(base) if start.has_weights else None
    if earlier:
        coverage.keys |= training_keys(base) or set()
    coverage.refuse_overlap(validation, "validation")
    np.save(settings.work / TRAINING_KEYS, np.array(sorted(coverage.keys), np.int64))
    if validation:
        write_rows(settings.work / VALIDATION, map(coverage.task.dump, validation))
    elif settings.validation_count and (settings.candidates > 1 or settings.start_is_candidate):
        print("there is no validation split, so the last step is exported", file=sys.stderr)

    data = origin.model_dump(exclude={"round", "taught_range"}) | {"training_range": None}
    recipe = f"{stable_hash(settings.recipe(), data, earlier and earlier.recipe):x}"
    if earlier and 0 < earlier.origin.round < origin.round:
        recipe = earlier.recipe or recipe  # Seeds of self-training stop after different rounds.
    origin = origin.but(training_range=coverage.ranges, from_scratch=not start.has_weights)
    return Checkpoint(
        origin=_after(earlier.origin, origin) if earlier else origin,
        method=method,
        seed=settings.seed,
        base_model=base,
        first_model=earlier.first_model if earlier else base,
        recipe=recipe,
        spells_out=bool(earlier and earlier.spells_out),
    )


def _after(earlier: Origin, own: Origin) -> Origin:
    """A model keeps the sizes, the augmentations and the rounds that it has met."""
    taught = own.taught_range
    if earlier.round and not own.round:  # Other traces than its own, after self-training.
        taught = _joined(earlier.taught_range, own.training_range)
    return own.but(
        training_range=_joined(earlier.training_range, own.training_range),
        taught_range=taught,
        augmentations=list(dict.fromkeys([*earlier.augmentations, *own.augmentations])),
        from_scratch=earlier.from_scratch,
        round=max(earlier.round, own.round),
    )


def _joined(earlier: Ranges | None, own: Ranges | None) -> Ranges:
    ranges = dict(own or {})
    for axis, (low, high) in (earlier or {}).items():
        if axis in ranges:
            ranges[axis] = min(low, ranges[axis][0]), max(high, ranges[axis][1])
    return ranges


def spells_out(
    checkpoint: Checkpoint, task: Task[Any], problems: Iterable[Any], codec: Codec
) -> bool:
    """The record's value of that name, once the model has met these problems too."""
    if checkpoint.spells_out or not checkpoint.origin.from_scratch:
        return checkpoint.spells_out
    return any(hook.missing_token(task, problem, codec) for problem in problems)
