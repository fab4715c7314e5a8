"""The memory of a step on stock rows, by formulas.

Such a step cannot be rehearsed on fake tensors: masks, experts and recurrent layers all read their
data. The constants come from steps on real tensors, with which the tests compare the result.
"""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from secot.models.architectures import FUSED_HEAD, is_among
from secot.models.attention import attention_for
from secot.models.checkpoints import vocabulary_size
from secot.models.packing import SMALL_VOCABULARY, Family
from secot.training.costs import Workload
from secot.training.weights import text_only, with_adapters

_PER_SIDE = 4
"""Bytes that a layer keeps for a token, for each row and each column of the matrices it meets."""
_PER_SCORE = 10
"""Bytes that eager attention keeps for a head and a pair of tokens."""
_PER_LOGIT = 14
_TILE_BYTES = 2**28
"""Of TRL's fused head."""


def stock_step(workload: Workload, config: Any, heaviest: Family) -> tuple[float, float]:
    """Bytes on one rank: what stays between steps, and what a step adds at its peak."""
    settings, hardware = workload.settings, workload.hardware
    model = _empty_model(workload, config)
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters()) - trained
    shards = 1 if hardware.sharding == "ddp" else hardware.gpus
    state = 12 * trained + frozen * (2 if settings.keeps_frozen_narrow else 4)
    state += 2 * workload.shape.parameters * workload.has_reference
    if shards == 1:  # Autocast keeps a narrow copy of each trained weight.
        weights = 2.0 * trained
    else:  # The tables and two layers are whole, and so are their gradients.
        weights = 6 * (workload.shape.table_parameters + 2 * _layer_parameters(workload))
    step = 4 * trained / shards + weights + _activations(workload, config, model, heaviest)
    return state / shards, step


def _empty_model(workload: Workload, config: Any) -> Any:
    settings = workload.settings
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), trust_remote_code=settings.trust_remote_code
        )
        if settings.use_peft:
            return with_adapters(model, settings, workload.new_rows)
    return text_only(model)


def _layer_parameters(workload: Workload) -> float:
    shape = workload.shape
    return (shape.parameters - shape.table_parameters) / shape.layers


def _activations(workload: Workload, config: Any, model: Any, heaviest: Family) -> float:
    """Each branch is a row with a copy of the prompt, and all are as long as the longest."""
    shape, text = workload.shape, config.get_text_config()
    rows = workload.batches.per_device * len(heaviest.branches)
    reply = max(len(branch.ids) for branch in heaviest.branches)
    length = len(heaviest.prompt) + reply

    # A stack of experts is one tensor, of which a token meets only a few matrices.
    chosen = getattr(text, "num_experts_per_tok", None) or 1
    experts = chosen * sum(sum(p.shape[1:]) for p in model.parameters() if p.ndim == 3)
    layer = rows * length * _PER_SIDE * (shape.matrix_sides + experts) / shape.layers
    eager = attention_for(config) == "eager" or model.config._attn_implementation == "eager"
    heads = getattr(text, "num_attention_heads", 0)
    layer += rows * length**2 * (_PER_SCORE * heads if eager else 2)
    if workload.settings.trainer_value("gradient_checkpointing", True):
        layers = 1.5 * layer + 4 * rows * length * shape.width * shape.layers
    else:
        layers = layer * shape.layers

    vocabulary = vocabulary_size(config)
    fused = is_among(config, FUSED_HEAD) and vocabulary > SMALL_VOCABULARY
    return layers + (_TILE_BYTES if fused else _PER_LOGIT * rows * reply * vocabulary)
