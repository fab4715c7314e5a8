"""A packed row in fixed sizes, so that one CUDA graph can serve many rows.

The spare tokens form a run of their own. No other token sees them and none is a target, so they
change neither the loss nor the gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from secot.models import flash
from secot.models.packing import IGNORED, Packing

_SIZES_IN_AN_OCTAVE = 8
_HEADROOM = 1.15
"""For all sizes but the tokens, which cost the most."""


class Sizes(NamedTuple):
    tokens: int
    targets: int
    runs: int
    copies: int
    """Keys that attention reads, beyond one for each token."""
    longest_run: int
    most_keys: int

    @classmethod
    def needed(cls, packing: Packing) -> "Sizes":
        """The tokens are rounded up, and at least one is spare."""
        real = packing.ids.shape[1]
        unit = max(64, 2 ** (real.bit_length() - 1) // _SIZES_IN_AN_OCTAVE)
        runs = _with_spare_run(packing, tokens := (real // unit + 1) * unit)
        keys = [run.keys for run in runs]
        longest = max(2, *(len(run.own) for run in runs))
        return cls(tokens, len(packing.places), len(runs), sum(keys) - tokens, longest, max(keys))

    def holds(self, other: "Sizes") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def with_room_for(self, other: "Sizes") -> "Sizes":
        """Of two sizes with the same tokens."""
        pairs = zip(self, other, strict=True)
        grown = Sizes(*(max(mine, -int(-_HEADROOM * theirs // 8) * 8) for mine, theirs in pairs))
        return grown._replace(tokens=self.tokens, targets=min(grown.targets, self.tokens))


def _with_spare_run(packing: Packing, tokens: int) -> list[flash.Run]:
    return [*packing.runs, flash.Run(range(packing.ids.shape[1], tokens), [])]


class Padded(NamedTuple):
    """The members of `Packing` that `lean.py` reads."""

    ids: Tensor
    positions: Tensor
    targets: Tensor
    places: Tensor
    tables: flash.Tables
    like_gpu: bool = False

    @classmethod
    def of(cls, packing: Packing, sizes: Sizes) -> "Padded":
        """Both are on the host."""
        tokens, keys = sizes.tokens, sizes.tokens + sizes.copies
        tables = flash.tables_of(_with_spare_run(packing, tokens), lambda table: table)
        return cls(
            _filled(packing.ids, tokens, 0),
            _filled(packing.positions, tokens, 0),
            _filled(packing.targets, tokens, IGNORED),
            _filled(packing.places, sizes.targets, tokens - 1),
            flash.Tables(
                _filled(tables.query_edges, sizes.runs + 1, tokens),
                _filled(tables.key_edges, sizes.runs + 1, len(tables.sources)),
                _filled(tables.sources, keys, tokens),
                torch.tensor([sizes.longest_run, max(sizes.longest_run, sizes.most_keys)]),
            ),
        )

    @property
    def inputs(self) -> list[Tensor]:
        """What a GPU reads."""
        return [self.ids, self.positions, self.targets, self.places, *self.tables[:3]]

    def to(self, device: torch.device) -> "Padded":
        ids, positions, targets, places, *tables = (tensor.to(device) for tensor in self.inputs)
        return Padded(
            ids, positions, targets, places, flash.Tables._make([*tables, self.tables.longest])
        )


def _filled(tensor: Tensor, length: int, value: int) -> Tensor:
    return pad(tensor, (0, length - tensor.shape[-1]), value=value)
