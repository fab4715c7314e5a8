"""First-layer heads that attend to the previous token from the start of training.

They are the first half of an induction circuit, which finds a token in the prompt and copies the
next one. Neither half lowers the loss alone, so a tiny model can go thousands of steps without it.
"""

from typing import Any

import torch

_FAST_PAIRS = 3
"""RoPE's fastest pairs of dimensions. Together they tell one distance from those near it."""
_SHARPNESS = 2.0


@torch.no_grad()
def look_back(model: Any) -> None:
    """Give every token the same key, and as its query that key turned back by one position."""
    attention = model.model.layers[0].self_attn
    size = attention.head_dim
    heads = max(1, model.config.num_attention_heads // 2)
    rows = slice(heads * size)

    # Qwen3's projections have no bias. A direction on which embeddings agree stands in for one.
    table = model.get_input_embeddings().weight.float()
    common = torch.linalg.lstsq(table, torch.ones(len(table), 1), driver="gelsd").solution[:, 0]
    common = 2 * common / common.norm()

    angles = model.model.rotary_emb.inv_freq[:_FAST_PAIRS]
    query, key = torch.zeros(2, 2, size // 2)  # Each is [cosine or sine, pair].
    key[0, :_FAST_PAIRS] = 1
    query[:, :_FAST_PAIRS] = torch.stack([angles.cos(), -angles.sin()])
    attention.q_proj.weight[rows] = torch.outer(query.flatten(), common).repeat(heads, 1)
    attention.k_proj.weight[rows] = torch.outer(key.flatten(), common).repeat(heads, 1)
    attention.q_norm.weight.fill_(_SHARPNESS)
    attention.k_norm.weight.fill_(_SHARPNESS)
    # What a head writes then resembles what it read, so that later layers can match it at once.
    attention.o_proj.weight[:, rows] = attention.v_proj.weight[rows].T
