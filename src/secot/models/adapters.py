"""A LoRA adapter, as peft saves it, becomes an ordinary model by merging into its base."""

import warnings
from typing import Any

import torch
from safetensors import SafetensorError

from secot.errors import UserError, one_line
from secot.models.checkpoints import model_file

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def merged(base: Any, adapter: str) -> Any:
    """`base` is a loaded model, and is changed in place."""
    from peft import PeftModel, load_peft_weights

    # Without this, peft would look for a folder's name on the Hub.
    if not any(model_file(adapter, name) for name in _WEIGHTS):
        raise UserError(f"the adapter {adapter} has no {_WEIGHTS[0]}")
    was_tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
    try:
        _fit_vocabulary(base, load_peft_weights(adapter, device="cpu"))
        # peft warns of merging into tied tables, which `_untie` sees to.
        with warnings.catch_warnings(action="ignore"):
            wrapped = PeftModel.from_pretrained(
                base, adapter, torch_device="cpu", strict_adapter_check="ignore"
            )
            _require_every_weight(wrapped, adapter)
            _untie(base)
            model = wrapped.merge_and_unload(safe_merge=True)
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        cause = one_line(error)
        raise UserError(f"cannot merge the adapter {adapter} into its base: {cause}") from None
    _tie_if_equal(model, was_tied)
    return model.requires_grad_()


def _require_every_weight(wrapped: Any, adapter: str) -> None:
    """peft's own check also objects to the second copy that it saves of a resized table."""
    report = wrapped.load_adapter(
        adapter, "default", torch_device="cpu", strict_adapter_check="ignore"
    )
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    if unused := [key for key in report.unexpected_keys if ".modules_to_save." not in key]:
        raise ValueError(f"there is no place for {unused[0]}")


def _fit_vocabulary(base: Any, weights: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens holds whole tables, of another size."""
    embedding = base.get_input_embeddings()
    [name] = [name for name, module in base.named_modules() if module is embedding]
    for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
        table = weights.get(f"base_model.model.{name}.{suffix}")
        if table is not None and len(table) != embedding.num_embeddings:
            base.resize_token_embeddings(len(table), mean_resizing=False)


def _untie(model: Any) -> None:
    """Or what is merged into the output head would change the input embedding too."""
    head = model.get_output_embeddings()
    if hasattr(head, "base_layer") or hasattr(model.get_input_embeddings(), "base_layer"):
        head = getattr(head, "base_layer", head)
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _tie_if_equal(model: Any, was_tied: bool) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if tied := was_tied and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = tied
