"""The rows of each SFT step, shared out so that every micro-batch has about as many tokens.

The seed alone decides which rows make up a step, so any number of processes takes the same steps.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from transformers.trainer_pt_utils import BatchRebalanceSampler

from secot.training.batches import Batches


class StepSampler(BatchRebalanceSampler):
    """The trainer knows that this base class already yields one rank's micro-batches.

    Nothing else of it is used: it balances padded rows, and may put any number in a micro-batch.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batches: Batches,
        processes: int,
        rank: int,
        seed: int | None,
        drop_last: bool = False,
    ) -> None:
        """Without a seed, rows keep their order. The index `len(lengths)` means an empty row."""
        self.lengths, self.batches, self.processes = lengths, batches, processes
        self.rank, self.seed, self.epoch = rank, seed, 0
        self.drop_last = drop_last
        self.steps = (math.floor if drop_last else math.ceil)(len(lengths) / batches.rows)

    def __len__(self) -> int:
        return self.steps * self.batches.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(len(self.lengths)))
        if self.seed is not None:
            generator = torch.Generator().manual_seed(self.seed + self.epoch)
            order = torch.randperm(len(order), generator=generator).tolist()
        for start in range(0, self.steps * self.batches.rows, self.batches.rows):
            micro_batches = self._share_out(order[start : start + self.batches.rows])
            # Every rank must take part in every pass, even one that has no row left.
            for rows in micro_batches[self.rank :: self.processes]:
                yield rows or [len(self.lengths)]

    def _share_out(self, rows: Sequence[int]) -> list[list[int]]:
        """Longest first, each to the lightest micro-batch that still has room."""
        count = self.processes * self.batches.accumulation
        micro_batches: list[list[int]] = [[] for _ in range(count)]
        tokens = [0] * count
        for row in sorted(rows, key=lambda row: -self.lengths[row]):
            with_room = (n for n in range(count) if len(micro_batches[n]) < self.batches.per_device)
            lightest = min(with_room, key=tokens.__getitem__)
            micro_batches[lightest].append(row)
            tokens[lightest] += self.lengths[row]
        return micro_batches
