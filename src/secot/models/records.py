"""What a checkpoint says about itself, in `secot.json`, and how a model is found and hashed."""

import re
from pathlib import Path

import numpy as np

from secot.errors import UserError, one_line
from secot.files import Row, file_hash, stable_hash
from secot.runs import read_run, read_versioned

RECORD = "secot.json"
TRAINING_KEYS = "training_keys.npy"
_DECISIVE_FILES = ("*.safetensors", "*.bin", "*.jinja", "config.json", "tokenizer*.json", RECORD)


def model_file(model: str, name: str) -> Path | None:
    """One file of a local or Hub model; None if the model has no such file."""
    if Path(model).is_dir():
        return Path(model, name) if Path(model, name).is_file() else None
    owner = model.partition("/")[0]
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model) or Path(owner).exists():
        raise UserError(f"there is no model folder {model}")
    from transformers.utils import cached_file

    try:
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{model} is neither a folder nor a Hub model that you can reach ({one_line(error)})"
        ) from None
    return Path(found) if found else None


def config_file(model: str) -> Path:
    if Path(model, "run.json").is_file():
        read_run(Path(model), "sft", "grpo")
    if path := model_file(model, "config.json"):
        return path
    hint = (
        ""
        if Path(model).is_dir()
        else "; check its name, the network, `hf auth login` and its licence"
    )
    raise UserError(f"cannot find the model {model}: there is no config.json{hint}")


def read_record(model: str) -> Row:
    """Empty for a model that secot did not train."""
    path = config_file(model).with_name(RECORD) if Path(model).is_dir() else None
    path = path or model_file(model, RECORD)
    return read_versioned(path) if path and path.is_file() else {}


def training_keys(model: str) -> set[int]:
    """The content keys of every problem that secot trained the model on."""
    path = model_file(model, TRAINING_KEYS) if read_record(model) else None
    return set(np.load(path).tolist()) if path else set()


def model_hash(model: str) -> str:
    folder = config_file(model).parent
    if not Path(model).is_dir():
        return f"{model}@{folder.name}"  # The Hub's cache names a snapshot by its commit.
    files = sorted(path for pattern in _DECISIVE_FILES for path in folder.glob(pattern))
    return f"{stable_hash([(path.name, file_hash(path)) for path in files]):x}"
