"""An export's config, made right for transformers 4 too.

transformers 5 keeps a model's rotary settings under `rope_parameters`. Version 4 does not know that
key, and would take its defaults in silence: a base of 10,000 for Qwen2.5's 1,000,000. So the export
also holds each setting under its old name, which version 5 reads to the same effect.
"""

from pathlib import Path

from secot.files import Row, read_json, write_json

_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def add_old_rope_keys(folder: Path) -> None:
    config = read_json(folder / "config.json")
    for part in (config, *(value for value in config.values() if isinstance(value, dict))):
        if part.get("rope_parameters"):
            part |= _old_keys(part["rope_parameters"], part.get("model_type", ""))
    write_json(folder / "config.json", config)


def _old_keys(rope: Row, model_type: str) -> Row:
    if model_type in ("gemma3_text", "gemma3n_text"):
        local = rope["sliding_attention"]["rope_theta"]
        return _old_keys(rope["full_attention"], "") | {"rope_local_base_freq": local}
    if model_type == "olmo3":
        rope = rope.get("full_attention", rope)
    if "rope_theta" not in rope:  # The others with settings for each kind of layer came with 5.
        return {}
    keys = {name: rope[name] for name in _NEOX_NAMES if name in rope}
    keys["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    if model_type.startswith("gpt_neox"):
        keys |= {old: rope[name] for name, old in _NEOX_NAMES.items() if name in rope}
    return keys
