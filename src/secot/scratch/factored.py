"""Embeddings that are trained as sums of parts, and exported as ordinary tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from secot.models.embeddings import tables_of


class Factored(nn.Module):
    """An embedding table in which each row is a sum of parts, such as a cell's x and y."""

    def __init__(self, parts: Mapping[int, Sequence[str]], rows: int) -> None:
        super().__init__()
        numbers: dict[object, int] = {}
        bags = [
            [numbers.setdefault(part, len(numbers)) for part in parts.get(row, [row])]
            for row in range(rows)
        ]
        self.parts = len(numbers)
        self.shared = [number for part, number in numbers.items() if isinstance(part, str)]
        self.members = torch.tensor([part for bag in bags for part in bag])
        self.owners = torch.tensor([row for row, bag in enumerate(bags) for _ in bag])
        self.rows = rows

    def forward(self, parts: Tensor) -> Tensor:
        self.members, self.owners = self.members.to(parts.device), self.owners.to(parts.device)
        table = parts.new_zeros(self.rows, parts.shape[1])
        return table.index_add(0, self.owners, parts.index_select(0, self.members))

    def right_inverse(self, table: Tensor) -> Tensor:
        """Only ever given a fresh, random table, whose first rows serve as random parts."""
        parts = table[: self.parts].clone()
        if len(self.shared) <= parts.shape[1]:  # Orthogonal parts cannot be confused by chance.
            basis = torch.linalg.qr(parts[self.shared].T).Q.T
            parts[self.shared] = basis * parts.norm(dim=1).mean()
        return parts


def factor(model: Any, parts: Mapping[int, Sequence[str]]) -> None:
    for table in tables_of(model):
        parametrize.register_parametrization(table, "weight", Factored(parts, len(table.weight)))


def fold(model: Any) -> None:
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if parametrize.is_parametrized(table):
            weight = table.weight.detach()
            parametrize.remove_parametrizations(table, "weight")
            table.weight = nn.Parameter(weight)
