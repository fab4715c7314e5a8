"""Loading a model, with attention whose shape we choose if its architecture allows that.

In such a model, a forward pass that is given `layout=...` hands each layer's queries, keys and
values to that layout. Without one, it attends as under `sdpa`. Other models load as they are.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
)
from transformers.integrations import deepspeed
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import logging

from secot.errors import UserError, one_line
from secot.models.adapters import merged
from secot.models.architectures import is_causal, packs
from secot.models.checkpoints import adapter_base, config_file

ATTENTION = "secot"


class Layout(ABC):
    layers_seen = 0

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        """All tensors are [batch, heads, tokens, head size]."""

    def forward(self, model: Any, ids: Tensor, positions: Tensor, **options: Any) -> Any:
        self.layers_seen = 0
        # transformers builds no mask of its own when it is handed one with four dimensions.
        unused = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=ids.device)
        output = model(
            input_ids=ids,
            position_ids=positions,
            attention_mask=unused,
            use_cache=False,
            layout=self,
            **options,
        )
        if not self.layers_seen:
            raise UserError("this architecture does not use transformers' attention interface")
        return output


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if layout is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    layout.layers_seen += 1
    # Under autocast, the rotation leaves queries and keys wider than values.
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = layout.attend(module.layer_idx, query, key, value, options.get("scaling"))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attention)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def model_config(model: str, trust_remote_code: bool = False) -> Any:
    """An adapter has the config of its base model."""
    model = adapter_base(model) or model
    config_file(model)
    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config of {model}: {one_line(error)}") from None


def supported_config(model: str, trust_remote_code: bool = False) -> Any:
    """The config of a causal language model. No weights are read."""
    config = model_config(model, trust_remote_code)
    if not is_causal(config):
        raise UserError(f"{model} is a {config.model_type} model, and not a causal language model")
    return config


def attention_for(config: Any) -> str | None:
    """The `attn_implementation` to load a model with. None is transformers' own choice."""
    if packs(config):
        return ATTENTION
    # Under sdpa, transformers leaves out the cap on attention scores without a word.
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def is_packed(model: Any) -> bool:
    return model.config._attn_implementation == ATTENTION


def whole_models() -> AbstractContextManager[Any]:
    """Under ZeRO-3, transformers would shard a model as it loads, which takes every rank."""
    return patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None)


def load_model(model: str, dtype: Any, trust_remote_code: bool = False) -> Any:
    """In the type that they are stored in, the weights are mapped from the file and not copied.

    An adapter is merged into its base model.
    """
    if base := adapter_base(model):
        return merged(load_model(base, dtype, trust_remote_code), model)
    config = supported_config(model, trust_remote_code)
    logging.disable_progress_bar()
    # torch prefers cuDNN on an H100. It plans anew for each length, and ours seldom repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        loaded, report = AutoModelForCausalLM.from_pretrained(
            model,
            dtype=dtype,
            attn_implementation=attention_for(config),
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load the model {model}: {one_line(error)}") from None
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"the model {model} lacks {len(missing)} weights, such as {missing[0]}")
    return loaded
