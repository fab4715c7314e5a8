"""Rates and their 95% intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from secot.files import Row

Z = NormalDist().inv_cdf(0.975)


def rate(hits: float, count: int) -> Row:
    """With Wilson's interval. It is conservative where `hits` sums shares between 0 and 1."""
    if not count:
        return {"count": 0, "correct": 0, "rate": None, "low": None, "high": None}
    share, pull = hits / count, Z * Z / count
    centre = (share + pull / 2) / (1 + pull)
    half = Z * math.sqrt(max(share * (1 - share), 0) / count + pull / (4 * count)) / (1 + pull)
    low, high = (centre - half if hits else 0.0), (centre + half if hits < count else 1.0)
    return {"count": count, "correct": hits, "rate": share, "low": low, "high": high}


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Row:
    """The mean of first - second over the same problems, with Bonett and Price's interval.

    That interval adds one pair that favours each side, so it never has zero width.
    """
    differences = [a - b for a, b in zip(first, second, strict=True)]
    padded = [*differences, 1, -1]
    centre = fmean(padded)
    half = Z * math.sqrt((fmean(d * d for d in padded) - centre**2) / len(padded))
    return {
        "count": len(differences),
        "rate": fmean(differences),
        "low": max(centre - half, -1),
        "high": min(centre + half, 1),
    }


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's interval for the mean of independent runs."""
    from scipy.special import stdtrit

    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate (Chen et al. 2021) that one of k samples is correct."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
