"""How a model's files are found, in a folder or on the Hub, and how they are hashed."""

import re
from pathlib import Path
from typing import Any

from secot.errors import UserError, one_line
from secot.files import file_hash, stable_hash
from secot.records.runs import read_run

RECORD = "secot.json"
_HASHED_FILES = ("*.safetensors", "*.bin", "*.jinja", "config.json", "tokenizer*.json", RECORD)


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


def model_hash(model: str) -> str:
    folder = config_file(model).parent
    if not Path(model).is_dir():
        return f"{model}@{folder.name}"  # The Hub's cache names a snapshot by its commit.
    files = sorted(path for pattern in _HASHED_FILES for path in folder.glob(pattern))
    return f"{stable_hash([(path.name, file_hash(path)) for path in files]):x}"


def context_of(config: Any) -> int:
    """The most tokens that a prompt and its reply may have together."""
    return config.max_position_embeddings


def vocabulary_size(config: Any) -> int:
    return config.vocab_size
