"""Attention of new tokens to a past and to their own branches, without padding.

On a CPU the tokens attend a tile at a time. A tile's scores then stay in the processor's cache, and
the keys that come after it are left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from secot.models import onednn

_TOKENS_ON_A_CPU = 64


class Tiles:
    def __init__(self, past: int, branches: Sequence[int], query: Tensor, key_heads: int) -> None:
        """`branches` are lengths. `query` gives the heads, the device and the type."""
        causal = torch.block_diag(*(query.new_ones(n, n).tril() for n in branches))
        bias = pad(causal.log(), (past, 0))  # Minus infinity where a key is hidden.
        size = _TOKENS_ON_A_CPU if query.is_cpu else len(bias)
        self._biases = [
            tile[:, : past + (number + 1) * size].repeat(query.shape[1] // key_heads, 1)
            for number, tile in enumerate(bias.split(size))
        ]
        self._size = size

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: Any) -> Tensor:
        """All are [1, heads, tokens, head size]. The keys and values begin with the past's."""
        outputs = []
        for tile, bias in zip(query.split(self._size, 2), self._biases, strict=True):
            # Heads that share their keys are laid end to end, so that no key is copied.
            grouped = tile.reshape(1, keys.shape[1], -1, tile.shape[3])
            seen = keys[:, :, : bias.shape[1]], values[:, :, : bias.shape[1]]
            attend = onednn.attention if onednn.repays(bias) else scaled_dot_product_attention
            outputs.append(attend(grouped, *seen, bias, scale=scale).reshape(tile.shape))
        return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]
