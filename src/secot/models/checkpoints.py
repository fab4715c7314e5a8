"""How a model's files are found, in a folder or on the Hub, and how they are hashed."""

import re
from pathlib import Path
from typing import Any

from secot.errors import UserError, one_line
from secot.files import file_hash, read_json, stable_hash
from secot.records.checkpoint import Checkpoint
from secot.records.run_record import read_run

START_EXTRAS = "secot_start.json"
ADAPTER_CONFIG = "adapter_config.json"
UNSTATED_CONTEXT = 131_072
"""For a model whose config sets no limit, such as Mamba or BLOOM."""
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_HASHED_FILES = (
    *("*.safetensors", "*.bin", "*.jinja", "config.json", "tokenizer*.json"),
    *(Checkpoint.file_name, ADAPTER_CONFIG),
)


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


def adapter_base(model: str) -> str | None:
    """The model that a LoRA adapter, as peft saves it, was trained on. None for a whole model."""
    if not (path := model_file(model, ADAPTER_CONFIG)):
        return None
    adapter = read_json(path)
    if not isinstance(adapter, dict) or adapter.get("peft_type") != "LORA":
        raise UserError(f"{path} does not describe a LoRA adapter")
    if any(path.parent.glob("model*.safetensors")):
        raise UserError(f"{model} holds both an adapter and a whole model; keep one of them there")
    base = adapter.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"{path} names no base_model_name_or_path")
    if adapter.get("revision") and not Path(base).is_dir():
        raise UserError(
            f"{model} was trained on revision {adapter['revision']} of {base}; download that, and "
            f"give its folder as base_model_name_or_path in {ADAPTER_CONFIG}"
        )
    try:
        if model_file(base, ADAPTER_CONFIG):
            raise UserError(f"{base} is itself an adapter")
        config_file(base)
    except UserError as error:
        raise UserError(f"the base model in {path}: {error}") from None
    return base


def config_file(model: str) -> Path:
    """The file that makes a folder a model, or an adapter."""
    if Path(model, "run.json").is_file():
        read_run(Path(model), "sft", "grpo")
    if adapter_base(model) and (path := model_file(model, ADAPTER_CONFIG)):
        return path
    if path := model_file(model, "config.json"):
        return path
    hint = (
        ""
        if Path(model).is_dir()
        else "; check its name, the network, `hf auth login` and its licence"
    )
    raise UserError(f"cannot find the model {model}: there is no config.json{hint}")


def model_hash(model: str) -> str:
    """An adapter's hash covers its base model too."""
    base = adapter_base(model)
    return f"{_own_hash(model)}+{_own_hash(base)}" if base else _own_hash(model)


def _own_hash(model: str) -> str:
    folder = config_file(model).parent
    if not Path(model).is_dir():
        return f"{model}@{folder.name}"  # The Hub's cache names a snapshot by its commit.
    files = sorted(path for pattern in _HASHED_FILES for path in folder.glob(pattern))
    return f"{stable_hash([(path.name, file_hash(path)) for path in files]):x}"


def context_of(config: Any) -> int:
    """The most tokens that a prompt and its reply may have together."""
    stated = (getattr(config.get_text_config(), key, None) for key in _CONTEXT_KEYS)
    return next((limit for limit in stated if limit and limit > 0), UNSTATED_CONTEXT)


def vocabulary_size(config: Any) -> int:
    return config.get_text_config().vocab_size
