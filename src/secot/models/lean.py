"""SFT's loss for the plainest decoders, in bfloat16, without ever waiting for the GPU.

The model's own modules do the work. We call them in turn, so that each block can be compiled, and
so that the last states go to the head of `head.py`. One compilation serves all blocks and lengths.

A compiled block keeps only the results of its matrix products and of attention. What lies between
them is computed again inside the backward pass's kernels, which costs little and takes under half
the memory. A rehearsal keeps the same tensors, without compiling anything.
"""

import logging
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from secot.models.architectures import packs
from secot.models.attention import Layout
from secot.models.flash import HEAD_SIZES, FlashLayout
from secot.models.head import SummedLoss
from secot.models.packing import Packing

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
"""Their forward pass is the one below. Others scale embeddings or logits, or route to experts."""


def is_plain(config: Any) -> bool:
    if config.model_type not in MODEL_TYPES or not packs(config):
        return False
    head_size = getattr(config, "head_dim", None)
    return (head_size or config.hidden_size // config.num_attention_heads) in HEAD_SIZES


def summed_loss(model: Any, packing: Packing, recompute: bool, compiled: bool) -> Tensor:
    """The negative log-likelihood of all targets. With `recompute`, blocks keep only inputs."""
    model = model.get_base_model() if hasattr(model, "peft_config") else model
    decoder = model.model
    # Each weight is used once, so autocast's cache would only keep its copy alive.
    with torch.autocast(packing.ids.device.type, torch.bfloat16, cache_enabled=False):
        # Under LoRA, the first block would otherwise differ from the rest, and compile again.
        hidden = decoder.embed_tokens(packing.ids).requires_grad_()
        rotation = decoder.rotary_emb(hidden, packing.positions)
        if compiled and packing.tables:
            run = partial(_compiled(), rotation=rotation, tables=tuple(packing.tables))
            if packing.like_gpu:
                run = partial(_sparing_block, rotation=rotation, tables=packing.tables)
            _mark_lengths(rotation, packing.tables[:3])
        else:
            run = partial(_block, rotation=rotation, layout=packing)
        for block in decoder.layers:
            torch._dynamo.maybe_mark_dynamic(hidden, 1)
            if recompute:
                hidden = checkpoint(run, block, hidden, use_reentrant=False)
            else:
                hidden = run(block, hidden)
        hidden = decoder.norm(hidden[0].index_select(0, packing.places)).bfloat16()
    targets = packing.targets[0].index_select(0, packing.places)
    return SummedLoss.apply(hidden, model.get_output_embeddings().weight, targets)


def _mark_lengths(rotation: Sequence[Tensor], tables: Sequence[Tensor]) -> None:
    for tensor in rotation:
        torch._dynamo.maybe_mark_dynamic(tensor, 1)
    for tensor in tables:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def _block(block: Any, hidden: Tensor, rotation: Any, layout: Layout) -> Tensor:
    return block.forward(hidden, position_embeddings=rotation, layout=layout)


def _flash_block(block: Any, hidden: Tensor, rotation: Any, tables: Sequence[Tensor]) -> Tensor:
    return _block(block, hidden, rotation, FlashLayout(tables))


def _sparing_block(block: Any, hidden: Tensor, rotation: Any, tables: Sequence[Tensor]) -> Tensor:
    policy = partial(_what_to_keep, block.mlp.intermediate_size)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(
        _flash_block, block, hidden, rotation, tables, use_reentrant=False, context_fn=contexts
    )


def _what_to_keep(inner_width: int, _context: Any, operator: Any, *inputs: Any, **_: Any) -> Any:
    is_product = operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    # The block's last product is only added to its output, so no gradient needs it.
    is_needed = is_product and inputs[-1].shape[0] != inner_width
    if is_needed or operator == torch.ops.secot.attend.default:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


@cache
def _compiled() -> Any:
    # It would warn of in-place operations under our policy. These blocks have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    return torch.compile(_sparing_block, fullgraph=True)
