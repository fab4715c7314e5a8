"""`rounds.json`: what each round of self-training so far has measured and sampled."""

from secot.records.base import Record, StoredRecord
from secot.records.origin import Origin, Ranges
from secot.records.rate import Rate

ACCEPTED = "accepted.jsonl"
"""The round's own samples that the checker accepted, one for each problem that had any."""
BEST = "best"
"""A link to the model with the highest validation score so far."""


class SizeRate(Record):
    size: int
    success: Rate


class Sampling(Record):
    """What a model wrote for the next round's training."""

    sizes: list[int]
    problems: int
    samples: int
    tokens: int
    accepted: int
    """Problems with a sample that the checker accepted."""
    replayed: int
    """Rows of earlier rounds that the data set also holds."""


class Round(Record):
    """One model: how far it reaches, and what it wrote."""

    number: int
    """The rounds of self-training that the model has had."""
    model_hashes: list[str]
    """A Hub model has one by its name, and another by its files, as the link `best` has them."""
    training_range: Ranges | None
    validation: list[SizeRate]
    """From the smallest size up, until two in a row were out of reach."""
    score: float
    """The mean success over all sizes, in which a size that was not measured counts as 0."""
    mistakes: dict[str, int]
    """The first mistakes of the validation answers that failed."""
    sampling: Sampling | None = None


class Rounds(StoredRecord):
    file_name = "rounds.json"
    spread = ("origin",)

    origin: Origin
    axes: list[str]
    """A problem's size is the largest of these. Without any, all problems have the size 0."""
    sizes: list[int]
    recipe: str
    """A hash of the start's recipe and the rounds' settings, without their seeds."""
    seed: int
    history: list[Round]
    stopped: str | None
    """Why no further round follows."""

    @property
    def best(self) -> Round:
        """Of equal scores, the earliest."""
        return max(self.history, key=lambda each: each.score)
