"""Rates, differences and their 95% intervals.

A rate varies for two reasons: other problems could have been drawn, and another seed could have
been trained. Each gives a distance from the estimate to a bound, and the distances are added in
quadrature (Zou and Donner's MOVER).

- Over problems, the interval is Wilson's. Answers to one problem are not independent, so they
  count as one draw between them (Kish's effective sample size).
- Over seeds, it is Student's. With one seed there is none, and the interval holds for that model.

`tests/test_statistics.py` checks the coverage by simulation.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean, stdev, variance
from typing import NamedTuple

from secot.records.rate import Rate

Z = NormalDist().inv_cdf(0.975)

BySeed = Sequence[Sequence[float]]
"""For each seed, a value from 0 to 1 for each answer. All seeds answer the same problems."""


class Difference(NamedTuple):
    mean: float
    low: float
    high: float


def rate(hits: float, count: int) -> Rate:
    """Of independent draws."""
    if not count:
        return Rate(count=0, correct=0, rate=None, low=None, high=None)
    low, high = wilson(hits / count, count)
    return Rate(count=count, correct=hits, rate=hits / count, low=low, high=high)


def wilson(share: float, draws: float) -> tuple[float, float]:
    """It is conservative where each draw is itself a share between 0 and 1."""
    pull = Z * Z / draws
    centre = (share + pull / 2) / (1 + pull)
    half = Z * math.sqrt(max(share * (1 - share), 0) / draws + pull / (4 * draws)) / (1 + pull)
    return (centre - half if share else 0.0), (centre + half if share < 1 else 1.0)


def independent_draws(problems: Sequence[Hashable]) -> float:
    """What answers to these problems are worth: the number of problems, if each has as many."""
    return len(problems) ** 2 / sum(count**2 for count in Counter(problems).values())


def rate_over(values: BySeed, problems: Sequence[Hashable]) -> Rate:
    """The mean over answers and seeds. `problems` tells which problem each answer is to."""
    if not problems:
        return rate(0, 0)
    hits = sum(values[0]) if len(values) == 1 else fmean(map(sum, values))
    share = hits / len(problems)
    low, high = wilson(share, independent_draws(problems))
    if seeds := _over_seeds(values):
        low = max(0.0, share - math.hypot(share - low, seeds))
        high = min(1.0, share + math.hypot(high - share, seeds))
    return Rate(count=len(problems), correct=hits, rate=share, low=low, high=high)


def paired_difference(first: BySeed, second: BySeed, problems: Sequence[Hashable]) -> Difference:
    """The mean of first - second on the same problems. The two may have different seeds.

    Over problems the interval is Bonett and Price's. It adds one pair that favours each side, so it
    never has zero width.
    """
    means = [map(fmean, zip(*values, strict=True)) for values in (first, second)]
    differences = [a - b for a, b in zip(*means, strict=True)]
    draws, mean = independent_draws(problems), fmean(differences)
    centre = draws * mean / (draws + 2)
    square = (draws * fmean(d * d for d in differences) + 2) / (draws + 2)
    over_problems = Z * math.sqrt((square - centre**2) / (draws + 2))
    half = math.hypot(over_problems, _over_seeds(first, second))
    return Difference(mean, max(centre - half, -1), min(centre + half, 1))


def _over_seeds(*methods: BySeed) -> float:
    """Half of Student's interval for one method's mean, or of Welch's for a difference."""
    means = [[fmean(seed) for seed in method] for method in methods if len(method) > 1]
    variances = [variance(seeds) / len(seeds) for seeds in means]
    if not (total := sum(variances)):
        return 0
    freedom = total**2 / sum(v**2 / (len(s) - 1) for v, s in zip(variances, means, strict=True))
    return _student(freedom) * math.sqrt(total)


def _student(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Student's interval for the mean of independent runs."""
    half = _student(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - half, fmean(values) + half


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate (Chen et al. 2021) that one of k samples is correct."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
