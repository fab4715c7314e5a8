"""What secot knows of a model that it trained: its record, and the problems that it saw."""

from pathlib import Path

import numpy as np

from secot.files import Row
from secot.models.checkpoints import RECORD, config_file, model_file
from secot.records.runs import read_versioned

TRAINING_KEYS = "training_keys.npy"


def read_record(model: str) -> Row:
    """Empty for a model that secot did not train."""
    path = config_file(model).with_name(RECORD) if Path(model).is_dir() else None
    path = path or model_file(model, RECORD)
    return read_versioned(path) if path and path.is_file() else {}


def training_keys(model: str) -> set[int]:
    """The content keys of every problem that secot trained the model on."""
    path = model_file(model, TRAINING_KEYS) if read_record(model) else None
    return set(np.load(path).tolist()) if path else set()
