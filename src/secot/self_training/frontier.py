"""The rules of self-training: which sizes to measure, where to sample, and when to stop."""

from collections.abc import Sequence

from secot.records.rounds import Round, SizeRate
from secot.self_training.settings import RoundSettings

_SIZES_PAST_THE_FRONTIER = 2
"""Measuring ends when this many sizes in a row are out of reach. One could be chance."""


def sizes_to_measure_next(
    sizes: Sequence[int], measured: Sequence[SizeRate], known_up_to: float, in_reach: float
) -> list[int]:
    """The next batch, or none. The first goes a little past the sizes that the model knows."""
    left = [size for size in sizes if not measured or size > measured[-1].size]
    latest = measured[-_SIZES_PAST_THE_FRONTIER:]
    if measured and all(_rate(each) < in_reach for each in latest):
        return []
    known = sum(size <= known_up_to for size in left)
    return left[: known + _SIZES_PAST_THE_FRONTIER]


def score(sizes: Sequence[int], measured: Sequence[SizeRate]) -> float:
    return sum(map(_rate, measured)) / len(sizes)


def sizes_to_sample(
    measured: Sequence[SizeRate], settings: RoundSettings, is_first: bool
) -> list[int]:
    """Those that the model solves sometimes, but not always.

    The first round also samples the mastered ones. Later rounds replay those samples, and so keep
    the small sizes in training without a solver's trace.
    """
    reached = [each for each in measured if _rate(each) >= settings.in_reach]
    if not reached:
        return [max(measured, key=_rate).size]
    open_sizes = [each.size for each in reached if _rate(each) < settings.mastered]
    if not open_sizes:  # Success falls off a cliff, so sample on both sides of its edge.
        open_sizes = [each.size for each in measured if each.size >= reached[-1].size][:2]
    return sorted({*open_sizes, *(each.size for each in reached if is_first)})


def reason_to_stop(history: Sequence[Round], settings: RoundSettings) -> str | None:
    scores = [each.score for each in history]
    if max(scores) + settings.least_gain >= 1:
        return "validation leaves nothing to gain"
    before, lately = scores[: -settings.patience], scores[-settings.patience :]
    if before and max(lately) <= max(before) + settings.least_gain:
        rounds = "round" if settings.patience == 1 else f"{settings.patience} rounds"
        return f"the last {rounds} gained nothing on validation"
    return "no more rounds were asked for" if settings.last else None


def _rate(each: SizeRate) -> float:
    return each.success.rate or 0
