"""The keys and values of a batch that is being decoded, for models that take packed rows.

Each row has its own length, and is fed its own number of tokens in a step. The tokens go through
the model end to end, and are padded for attention alone. On a CPU, where padding costs more than a
call, a row that is fed many tokens attends by itself.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from secot.engines.tiles import Tiles
from secot.models.attention import Layout
from secot.models.codec import Ids

_CALL, _READING = 1500, 2
"""On a CPU, in pairs of a token and a key: the cost of a call of attention, and to read a key."""


class _Padded:
    """One call of attention for the rows that are fed `counts` tokens after `before` others."""

    def __init__(self, counts: Any, before: Any, places: Any, device: Any) -> None:
        """`places` are where each row's tokens begin in the step."""
        present = np.flatnonzero(counts)
        self._range = slice(present[0], present[-1] + 1)
        self._used = int((before + counts)[present].max())
        counts, before, places = counts[self._range], before[self._range], places[self._range]
        rows, columns = _rows_and_columns(counts)
        indices = torch.from_numpy(np.stack([rows, columns, places[rows] + columns])).to(device)
        self._rows, self._columns, self._tokens = indices
        last_seen = torch.from_numpy(before[:, None] + np.arange(counts.max())).to(device)
        # [rows, 1, 1, most tokens fed, keys]
        self._mask = torch.arange(self._used, device=device) <= last_seen[:, None, None, :, None]
        self._bias: Tensor | None = None

    def attend(self, query: Tensor, store: Tensor, scale: Any, out: Tensor) -> None:
        """`query` and `out` are [tokens, heads, head size], and `store` is one layer's."""
        rows, _, _, width, used = self._mask.shape
        _, heads, size = query.shape
        keys, values = store[:, self._range, :, :used]
        padded = query.new_zeros(rows, heads, width, size)
        padded[self._rows, :, self._columns] = query[self._tokens]
        # Heads that share their keys are laid end to end, so that no key is copied.
        if self._bias is None:
            bias = query.new_full((rows, 1, heads // keys.shape[1], width, used), -torch.inf)
            self._bias = bias.masked_fill_(self._mask, 0).flatten(2, 3)
        grouped = padded.view(rows, keys.shape[1], -1, size)
        output = scaled_dot_product_attention(grouped, keys, values, self._bias, scale=scale)
        out[self._tokens] = output.reshape(padded.shape)[self._rows, :, self._columns]


def _rows_and_columns(counts: Any) -> tuple[Any, Any]:
    """Of each token, if the rows are fed `counts` tokens."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]


def _cheapest_width(counts: Any, lengths: Any) -> int:
    """To pad the rows to, on a CPU. The wider ones attend alone."""
    widths = np.unique(np.append(counts, 0))
    alone = (counts > widths[:, None]) @ (_CALL + (counts + _READING) * lengths)
    padded = (widths > 0) * (2 * _CALL + (widths + _READING) * len(counts) * lengths.max())
    return int(widths[(alone + padded).argmin()])


class RowCache(Layout):
    def __init__(self, states: Sequence[Tensor], most_rows: int, room: int) -> None:
        """A state is [layers, 2, heads, tokens, head size]. The longest can grow by `room`."""
        layers, _, heads, _, size = states[0].shape
        self.slots = max(state.shape[3] for state in states) + room
        self._store = states[0].new_empty(layers, 2, most_rows, heads, self.slots, size)
        self.lengths: list[int] = []
        """To lower a row's length is to forget its last tokens."""
        self._touched = self.slots - room
        """Later slots of every row are fresh memory, whose NaNs a mask would not hide."""
        for state in states:
            self.add(state)

    def add(self, state: Tensor) -> None:
        row, length = self._store[:, :, len(self.lengths)], state.shape[3]
        row[..., :length, :] = state
        row[..., length : self._touched, :] = 0
        self.lengths.append(length)

    def drop(self, row: int) -> None:
        """The last row takes its place."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.state(row, length).copy_(self.state(len(self.lengths), length))
            self.lengths[row] = length

    def state(self, row: int, length: int) -> Tensor:
        return self._store[:, :, row, :, :length]

    def step(self, model: Any, fed: Sequence[Ids]) -> Tensor:
        """Append each row's tokens, and return their hidden states: [tokens, hidden size]."""
        counts, before = np.array([len(ids) for ids in fed]), np.array(self.lengths)
        rows, columns = _rows_and_columns(counts)
        ids = np.fromiter(chain.from_iterable(fed), np.int64)
        device = self._store.device
        tokens = torch.from_numpy(np.stack([ids, rows, before[rows] + columns])).to(device)
        self._rows, self._positions = tokens[1:]
        self.lengths = (before + counts).tolist()
        if (longest := max(self.lengths)) > self._touched:
            self._store[:, :, : len(fed), :, self._touched : longest] = 0
            self._touched = longest

        width = _cheapest_width(counts, before + counts) if self._store.is_cpu else counts.max()
        narrow, places = counts * (counts <= width), np.cumsum(counts) - counts
        self._padded = _Padded(narrow, before, places, device) if narrow.any() else None
        self._alone = {
            int(row): slice(int(places[row]), int(places[row] + counts[row]))
            for row in np.flatnonzero(counts > width)
        }
        self._tiles: dict[int, Tiles] = {}
        return self.forward(model.base_model, tokens[:1], self._positions[None])[0][0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        store = self._store[layer]
        store[0, self._rows, :, self._positions] = key[0].transpose(0, 1)
        store[1, self._rows, :, self._positions] = value[0].transpose(0, 1)
        by_token = query[0].transpose(0, 1)
        output = by_token.new_empty(by_token.shape)
        if self._padded:
            self._padded.attend(by_token, store, scale, output)
        by_head = output.transpose(0, 1)[None]
        for row, own in self._alone.items():
            if row not in self._tiles:
                count = own.stop - own.start
                self._tiles[row] = Tiles(self.lengths[row] - count, [count], query, key.shape[1])
            keys, values = store[:, row, None]
            by_head[:, :, own] = self._tiles[row].attend(query[:, :, own], keys, values, scale)
        return by_head
