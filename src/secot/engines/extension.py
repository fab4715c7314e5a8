"""A forward pass over tokens that follow others, whose keys and values are known already.

    piece 1:   (r1 r2 r3) a1 a2            tokens in brackets are not computed
    piece 2:   (r1 r2 r3 a1) b1 | c1 c2    each branch sees the past and itself

A state is [layers, 2, heads, tokens, head size]. The pieces attend in order, layer by layer, so a
piece's past may be the state that an earlier piece of the same pass is writing.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from secot.engines.tiles import Tiles
from secot.models.attention import Layout
from secot.models.codec import Ids


class Piece(NamedTuple):
    past: Tensor
    branches: Sequence[Ids]
    whole: Tensor | None = None
    """If given, it is filled with the state of the past and the branches."""


class Extension(Layout):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._lengths = [sum(map(len, piece.branches)) for piece in pieces]
        self._tiles: list[Tiles] = []

    def run(self, model: Any) -> Tensor:
        """The hidden states of all branches, end to end: [tokens, hidden size]."""
        branches = [(piece.past.shape[3], ids) for piece in self._pieces for ids in piece.branches]
        ids = chain.from_iterable(ids for _, ids in branches)
        positions = chain.from_iterable(range(start, start + len(ids)) for start, ids in branches)
        tokens = torch.tensor([list(ids), list(positions)], device=model.device)
        return self.forward(model.base_model, tokens[:1], tokens[1:])[0][0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        if not self._tiles:
            self._tiles = [
                Tiles(piece.past.shape[3], list(map(len, piece.branches)), query, key.shape[1])
                for piece in self._pieces
            ]
        queries, states = query.split(self._lengths, 2), torch.cat([key, value])
        outputs = []
        for piece, own_query, own_state, tiles in zip(
            self._pieces, queries, states.split(self._lengths, 2), self._tiles, strict=True
        ):
            kept = None if piece.whole is None else piece.whole[layer]
            seen = torch.cat([piece.past[layer], own_state], 2, out=kept)
            outputs.append(tiles.attend(own_query, seen[:1], seen[1:], scale))
        return torch.cat(outputs, 2)
