"""What secot knows of a model that it trained: its record, its training, and what it saw."""

import math
from pathlib import Path
from statistics import fmean

import numpy as np

from secot.files import Row, load_rows
from secot.models.checkpoints import model_file
from secot.records.checkpoint import Checkpoint, LogPoint, Training
from secot.records.run_record import read_run, run_in

TRAINING_KEYS, TRAINING_LOG = "training_keys.npy", "training_log.jsonl"
_CURVE_POINTS = 200


def read_checkpoint(model: str) -> Checkpoint | None:
    """None for a model that secot did not train."""
    if run_in(Path(model)):
        read_run(Path(model), "sft", "grpo")
    path = model_file(model, Checkpoint.file_name)
    return Checkpoint.read(path.parent) if path else None


def training_keys(model: str) -> set[int] | None:
    """The content keys of every problem that secot trained the model on, if they came with it."""
    path = model_file(model, TRAINING_KEYS)
    return set(np.load(path).tolist()) if path else None


def training_of(model: str, checkpoint: Checkpoint) -> Training | None:
    """None if the checkpoint has been taken out of its run's folder."""
    folder = Path(model).resolve().parents[1] if checkpoint.snapshot else Path(model)
    run = run_in(folder)
    if not (run and run.training and (folder / TRAINING_LOG).is_file()):
        return None
    log = [row for row in load_rows(folder / TRAINING_LOG) if "loss" in row]
    each = max(1, math.ceil(len(log) / _CURVE_POINTS))
    curve = [_mean_point(log[at : at + each]) for at in range(0, len(log), each)]
    return Training(command=run.command, settings=run.settings, course=run.training, curve=curve)


def _mean_point(rows: list[Row]) -> LogPoint:
    rewards = [row["reward"] for row in rows if "reward" in row]
    return LogPoint(
        step=rows[-1]["step"],
        loss=fmean(row["loss"] for row in rows),
        reward=fmean(rewards) if rewards else None,
    )
