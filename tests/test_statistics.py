"""Intervals against scipy, and their coverage by simulation."""

import itertools
import math

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from secot.evaluation.statistics import paired_difference, pass_at, rate, rate_over

TRIALS = 300
DESIGNS = [
    # problems, answers to each, seeds, and the spread of logits between problems and between seeds
    (50, 1, 1, 0, 0),
    (10, 32, 1, 3, 0),
    (40, 1, 3, 2, 1),
    (100, 1, 2, 1, 0.5),
    (12, 4, 5, 2, 1),
]


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 10), (600, 600)])
def test_intervals_are_wilsons(hits, count):
    ours, theirs = rate(hits, count), binomtest(hits, count).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx(theirs)


def true_rate(skill, by_problem, by_seed):
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    return weights @ expit(skill + math.hypot(by_problem, by_seed) * nodes) / weights.sum()


def verdicts(random, skill, ease, seeds, by_seed):
    chances = expit(skill + ease + by_seed * random.normal(size=(seeds, 1)))
    return (random.random(chances.shape) < chances).tolist()


@pytest.mark.parametrize(("problems", "answers", "seeds", "by_problem", "by_seed"), DESIGNS)
def test_intervals_cover_the_truth(problems, answers, seeds, by_problem, by_seed):
    random, keys = np.random.default_rng(0), np.repeat(range(problems), answers).tolist()
    better, worse = (true_rate(skill, by_problem, by_seed) for skill in (1, 0))
    rates = differences = 0
    for _ in range(TRIALS):
        ease = np.repeat(by_problem * random.normal(size=problems), answers)
        first, second = (verdicts(random, skill, ease, seeds, by_seed) for skill in (1, 0))
        found, difference = rate_over(first, keys), paired_difference(first, second, keys)
        rates += found.low <= better <= found.high
        differences += difference.low <= better - worse <= difference.high
    print(f"coverage {rates / TRIALS:.3f} {differences / TRIALS:.3f}")
    assert min(rates, differences) >= 0.93 * TRIALS
    if seeds == answers == 1:  # With nothing to allow for, an interval is no wider than it must be.
        assert max(rates, differences) <= 0.98 * TRIALS


def share(percent):
    return [place < percent for place in range(100)] * 10


def test_one_bad_seed_leaves_a_difference_unclear():
    problems = range(1000)
    steady = [share(56), share(56), share(57)]
    assert paired_difference([share(95), share(89), share(5)], steady, problems).low < 0
    assert paired_difference([share(95), share(89), share(92)], steady, problems).low > 0


def test_pass_at_k_is_the_mean_over_all_subsets():
    subsets = list(itertools.combinations([1, 1, 0, 0, 0, 0, 0], 3))
    assert math.isclose(pass_at(3, 7, 2), sum(map(any, subsets)) / len(subsets))
