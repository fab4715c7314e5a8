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
        return f"{percent(self.rate)}% ({self.low * 100:.1f} to {self.high * 100:.1f})"


def percent(share: float) -> str:
    """To one decimal, but only all is 100.0, and only none is 0.0."""
    text = f"{100 * share:.1f}"
    if text in ("0.0", "100.0") and 1e-9 < share < 1 - 1e-9:
        return "<0.1" if text == "0.0" else ">99.9"
    return text
