"""A share with its 95% interval. `secot.evaluation.statistics` computes them."""

from secot.records.base import Number, Record


class Rate(Record):
    count: int
    correct: Number
    """Not whole where it sums shares, such as means over seeds."""
    rate: float | None
    """None if `count` is 0, and so are the bounds."""
    low: float | None
    high: float | None

    def __str__(self) -> str:
        if self.rate is None or self.low is None or self.high is None:
            return "-"
        return f"{self.rate:.1%} ({self.low * 100:.1f} to {self.high * 100:.1f})"
