"""Rare hits, by fixed-effort splitting.

The way to the target is cut into nested levels. Rollouts that reach a level are cloned at that very
point, and the clones try for the next. The product of the levels' success rates is an unbiased
estimate of the hit probability. Independent repeats give the interval.
"""

import math
from collections.abc import Callable, Sequence
from random import Random
from statistics import fmean
from typing import Any, TypeVar

import numpy as np

from secot.decoding.driver import Search, together
from secot.evaluation.statistics import mean_interval, wilson
from secot.files import Row, stable_hash
from secot.reach.mdp import Mdp

S = TypeVar("S")

Advance = Callable[[Sequence[S], int, int], Search[list[S]]]
"""(starting points, level, seed) gives those that reached the level, each stopped right there."""


def split(
    start: S, advance: Advance[S], levels: int, effort: int, repeats: int, seed: int
) -> Search[Row]:
    runs = [_one_run(start, advance, levels, effort, stable_hash(seed, n)) for n in range(repeats)]
    estimates, bounds = zip(*(yield from together(runs)), strict=True)
    low, high = mean_interval(estimates)
    # Repeats that all died out agree on zero, which says nothing; their upper bounds do.
    high = high if any(estimates) else fmean(bounds)
    return {"estimate": fmean(estimates), "low": max(low, 0), "high": min(high, 1)}


def _one_run(
    start: S, advance: Advance[S], levels: int, effort: int, seed: int
) -> Search[tuple[float, float]]:
    """The estimate, and an upper bound for the case that it is zero."""
    random, survivors, estimate = Random(seed), [start], 1.0
    for level in range(1, levels + 1):
        whole, rest = divmod(effort, len(survivors))
        clones = survivors * whole + random.sample(survivors, rest)
        survivors = yield from advance(clones, level, stable_hash(seed, level))
        if not survivors:
            return 0.0, estimate * wilson(0, effort)[1]
        estimate *= len(survivors) / effort
    return estimate, estimate


def split_mdp(
    mdp: Mdp, distance: int, horizon: int, radius: int, effort: int, repeats: int, seed: int
) -> Row:
    """The estimator on simulated walks, where the answer is known. The endpoint is all zeros."""
    spent = 0

    def advance(points: Sequence[Any], level: int, seed: int) -> Search[list[Any]]:
        nonlocal spent
        yield from ()
        random, reached = np.random.default_rng(seed), list[Any]()
        states, times = np.array([p[0] for p in points]), np.array([p[1] for p in points])
        while len(states := states[times < horizon]):
            times = times[times < horizon] + 1
            mdp.walk(states, random)
            spent += len(states)
            arrived = np.count_nonzero(states, axis=1) <= distance - level
            reached += zip(states[arrived], times[arrived], strict=True)
            states, times = states[~arrived], times[~arrived]
        return reached

    start = (np.arange(mdp.dims) < distance).astype(np.int64), 0
    search = split(start, advance, distance - radius, effort, repeats, seed)
    try:
        next(search)
    except StopIteration as stop:
        result = stop.value
    # To land within a factor of 2 nine times in ten, plain sampling needs about six hits.
    plain = 6 * horizon / result["estimate"] if result["estimate"] else math.nan
    return {**result, "steps": spent, "plain_steps": None if math.isnan(plain) else round(plain)}
