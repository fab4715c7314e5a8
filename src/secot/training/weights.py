"""A model's way through training: prepared once, wrapped by each rank, and unwrapped for export."""

from pathlib import Path
from typing import Any

import torch

from secot.errors import UserError, one_line
from secot.models.attention import whole_models
from secot.models.codec import Codec
from secot.models.embeddings import tables_of
from secot.models.old_readers import add_old_rope_keys
from secot.training.settings import TrainingSettings


def trainable_model(settings: TrainingSettings) -> Any:
    """Its base weights are still in the file's type: see `sharding.settle`."""
    dtype = "bfloat16" if settings.keeps_frozen_narrow else "auto"
    model, new_rows = settings.start.load(settings.start_folder, dtype)
    return with_adapters(model, settings, new_rows) if settings.use_peft else text_only(model)


def text_only(model: Any) -> Any:
    """Freeze the parts for pictures and sound. DDP would wait for their gradients in vain."""
    if model.config.get_text_config() is not model.config:
        parts = (model.get_decoder(), model.get_output_embeddings())
        in_use = {parameter for part in parts for parameter in part.parameters()}
        for parameter in set(model.parameters()) - in_use:
            parameter.requires_grad_(False)
    return model


def with_adapters(model: Any, settings: TrainingSettings, new_rows: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    with_tables = settings.lora_embeddings and new_rows
    names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    targets = settings.lora_target_modules
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        modules_to_save=[names[t].rpartition(".")[2] for t in tables] if with_tables else None,
        ensure_weight_tying=with_tables and len(tables_of(model)) == 1,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"lora_target_modules: {one_line(error)}") from None
    text_only(model.get_base_model())
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def export(snapshot: Path, settings: TrainingSettings, dtype: str, out: Path) -> None:
    """Write an ordinary checkpoint: adapters merged, embeddings folded, no wrapper's names."""
    with whole_models():
        model = trainable_model(settings.model_copy(update={"frozen_dtype": "float32"}))
    state = torch.load(snapshot, mmap=True)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if missing := trained - state.keys():
        raise RuntimeError(f"the snapshot {snapshot} lacks {min(missing)}")
    if settings.use_peft:
        model.float()
    for name in trained:  # Not a copy, since several ranks of one node export at once.
        model.get_parameter(name).data = state[name]
    if settings.use_peft:
        model = model.merge_and_unload()
    settings.start.unwrap(model)
    _save(model.to(getattr(torch, dtype)), settings, out)


def export_start(settings: TrainingSettings, out: Path) -> None:
    """The starting weights. They keep their own type, unless `export_dtype` names one."""
    with whole_models():
        model, _ = settings.start.load(settings.start_folder, settings.export_dtype)
    settings.start.unwrap(model)
    _save(model, settings, out)


def _save(model: Any, settings: TrainingSettings, out: Path) -> None:
    model.config.update({"use_cache": True, "pad_token_id": None})
    model.save_pretrained(out)
    add_old_rope_keys(out)
    codec = Codec.load(str(settings.start_folder), settings.trust_remote_code)
    codec.tokenizer.save_pretrained(out)
