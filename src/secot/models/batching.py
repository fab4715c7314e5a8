"""How a batch of examples goes through a model."""

from collections.abc import Sequence
from typing import Any

from secot.models.packing import Family, Packing


def batch_of(families: Sequence[Family], model: Any, device: Any = "cpu") -> Packing:
    return Packing(families, device)
