"""The keys and values of a batch that is being decoded, for models that take packed rows.

Each row has its own length, and is fed its own number of tokens in a step. The tokens go through
the model end to end, and are padded for attention alone.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from secot.models.attention import Layout
from secot.models.codec import Ids


class RowCache(Layout):
    def __init__(self, states: Sequence[Tensor], most_rows: int, room: int) -> None:
        """A state is [layers, 2, heads, tokens, head size]. The longest can grow by `room`."""
        layers, _, heads, _, size = states[0].shape
        self.slots = max(state.shape[3] for state in states) + room
        self._store = states[0].new_empty(layers, 2, most_rows, heads, self.slots, size)
        self.lengths: list[int] = []
        """To lower a row's length is to forget its last tokens."""
        for state in states:
            self.add(state)

    def add(self, state: Tensor) -> None:
        row, length = self._store[:, :, len(self.lengths)], state.shape[3]
        row[..., :length, :] = state
        row[..., length:, :] = 0  # A mask would not hide a NaN in fresh memory.
        self.lengths.append(length)

    def state(self, row: int, length: int) -> Tensor:
        return self._store[:, :, row, :, :length]

    def step(self, model: Any, fed: Sequence[Ids]) -> Tensor:
        """Append each row's tokens, and return their hidden states: [tokens, hidden size]."""
        counts, before = np.array([len(ids) for ids in fed]), np.array(self.lengths)
        rows = np.repeat(np.arange(len(fed)), counts)
        columns = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        ids = np.fromiter(chain.from_iterable(fed), np.int64)
        device = self._store.device
        tokens = torch.from_numpy(np.stack([ids, rows, columns, before[rows] + columns])).to(device)
        self._rows, self._columns, self._positions = tokens[1:]
        self.lengths = (before + counts).tolist()
        last_seen = torch.from_numpy(before[:, None] + np.arange(counts.max())).to(device)
        # [rows, 1, 1, most tokens fed, keys]
        self._mask = (
            torch.arange(max(self.lengths), device=device) <= last_seen[:, None, None, :, None]
        )
        self._bias: Tensor | None = None
        return self.forward(model.base_model, tokens[:1], self._positions[None])[0][0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        rows, _, _, width, used = self._mask.shape
        heads, key_heads, size = query.shape[1], key.shape[1], query.shape[3]
        keys, values = self._store[layer, :, :rows, :, :used]
        keys[self._rows, :, self._positions] = key[0].transpose(0, 1)
        values[self._rows, :, self._positions] = value[0].transpose(0, 1)
        padded = query.new_zeros(rows, heads, width, size)
        padded[self._rows, :, self._columns] = query[0].transpose(0, 1)
        # Heads that share their keys are laid end to end, so that no key is copied.
        if self._bias is None:
            bias = query.new_full((rows, 1, heads // key_heads, width, used), -torch.inf)
            self._bias = bias.masked_fill_(self._mask, 0).flatten(2, 3)
        grouped = padded.view(rows, key_heads, -1, size)
        output = scaled_dot_product_attention(grouped, keys, values, self._bias, scale=scale)
        return output.reshape(padded.shape)[self._rows, :, self._columns].transpose(0, 1)[None]
