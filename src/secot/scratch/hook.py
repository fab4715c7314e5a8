"""The one way into this package: for the data builder, SFT and evaluation."""

from typing import Any

from pydantic import Field

from secot.files import Row
from secot.models.codec import Codec
from secot.models.start import Start
from secot.scratch import decoy_rows
from secot.scratch.start import AidedStart, RandomStart
from secot.scratch.tiny import TINY, TinyShape
from secot.scratch.vocabularies import essential_words
from secot.settings import Settings
from secot.tasks.base import Task
from secot.tasks.gridworld.task import Gridworld
from secot.traces.format import TraceFormat


def augmented_columns(
    task: Task[Any], problem: Any, trace_format: TraceFormat, row: int, seed: int
) -> Row:
    """What the task's options change in training row number `row`, or add to it."""
    if isinstance(task, Gridworld):
        return decoy_rows.with_decoys(task, problem, trace_format, row, seed)
    return {}


def augmentations(task: Task[Any]) -> list[str]:
    """A sentence for each of those changes, and the task's own."""
    decoys = decoy_rows.declared(task.options) if isinstance(task, Gridworld) else []
    return [*decoys, *task.augmentations()]


def options_for_own_samples(task: Task[Any]) -> Row:
    """Changes to the task's options, for rows that a trained model has written.

    Their prompts keep their decoys, from the first row on. Decoy blocks are the solver's work, and
    mazes stand in for the larger worlds that self-training really draws.
    """
    if isinstance(task, Gridworld):
        return {"decoys_from": 0, "decoy_blocks": 0, "mazes": 0}
    return {}


def missing_token(task: Task[Any], problem: Any, codec: Codec) -> str | None:
    """A word of the problem that a model from scratch should have a token for, and has none."""
    words = essential_words(task, problem)
    return next((word.strip() for word in words if len(codec.encode_short(word)) > 1), None)


class ScratchSettings(Settings):
    """The part of SFT's settings that a pretrained model does not need."""

    tiny: TinyShape = TinyShape()
    """The shape of the model `tiny`, as in --tiny.num_hidden_layers 3."""
    muon_learning_rate: float | None = Field(default=None, gt=0)
    """Train the layers' matrices with Muon at this rate, and the rest with AdamW."""
    curriculum: float = Field(default=0, ge=0, le=1)
    """With sequential sampling, this share of the rows comes first and from short to long."""
    position_gaps: int = Field(default=0, ge=0)
    """Training rows skip up to this many positions, so that short rows meet long distances."""

    def unused(self) -> dict[str, str]:
        unused, given = super().unused(), dict(self)
        if given["model_name_or_path"] != TINY:
            unused["tiny"] = "on a model that already has a shape"
        if given.get("train_sampling_strategy") != "sequential":
            unused["curriculum"] = "without train_sampling_strategy: sequential"
        return unused

    def aided(self, start: Start) -> Start:
        """`start` itself, unless these settings or its name ask for an aid."""
        aids: Row = {
            "muon_rate": self.muon_learning_rate,
            "curriculum": self.curriculum,
            "position_gaps": self.position_gaps,
        }
        if start.name == TINY:
            return RandomStart(start.name, shape=self.tiny, **aids)
        if any(aids.values()):
            return AidedStart(start.name, start.trust_remote_code, **aids)
        return start
