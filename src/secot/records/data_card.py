"""`card.json`: what a data set holds."""

from secot.records.base import Number, Record, StoredRecord
from secot.records.origin import Origin


class Spread(Record):
    min: Number
    mean: float
    median: float
    p99: float
    max: Number


class Split(Record):
    count: int
    distinct: int
    sizes_redrawn: int
    """How often a size was drawn again, because other splits hold all its problems."""
    measures: dict[str, Spread]
    dropped: dict[str, int] = {}
    """Wrong traces of the user's own that were left out, by their failure."""
    sha256: str | None = None
    """Of the split's file. Version 1 has none."""


class Proposals(Record):
    """How Algorithm 2 fared."""

    proposer: str
    proposals: int
    branches_per_step: float
    duplicate_share: float
    malformed_share: float
    gold_position: dict[str, float]


class DataCard(StoredRecord):
    file_name = "card.json"
    spread = ("origin",)

    origin: Origin
    seed: int
    tokenizer: str | None
    bootstrap: Proposals | None
    splits: dict[str, Split]
