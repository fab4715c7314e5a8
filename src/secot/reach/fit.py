"""Does I_eff predict reach? Logistic fits of hit rate, judged on problems that they did not see.

A point is one stage of one problem, and its predictors describe the guidance that is still missing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from secot.evaluation.statistics import mean_interval
from secot.records.probe import Fit, Predictor, ProbedProblem

FOLDS = 5
I_EFF = "I_eff"


class StagePoint(NamedTuple):
    problem: int
    hit_share: float
    i_eff: float
    others: dict[str, float | None]
    """The predictors that I_eff is compared with. None where a task does not define one."""


def points(probed: Sequence[ProbedProblem]) -> list[StagePoint]:
    found = []
    for number, problem in enumerate(probed):
        nats, legal = problem.surprisal, problem.surprisal.i_eff_legal_steps
        for stage in problem.stages:
            given = stage.guidance_steps
            if given == problem.steps or 0 in stage.hit_steps:
                continue  # The guidance already lies within the radius, so nothing is to predict.
            others = {
                "constant": 0,
                "I_eff over legal moves": sum(legal[given:]) if legal else None,
                "steps": problem.steps - given,
                "tokens": sum(nats.tokens_steps[given:]),
                "distance": problem.distances[given],
            }
            i_eff = sum(nats.i_eff_steps[given:])
            found.append(StagePoint(number, stage.hit.rate or 0, i_eff, others))
    return found


def _losses(weights: Any, x: Any, shares: Any) -> Any:
    logits = weights[0] + weights[1] * x
    return np.logaddexp(0, logits) - shares * logits


def _fit(x: Any, shares: Any) -> Any:
    from scipy.optimize import minimize

    # The faint penalty keeps the fit finite where a predictor separates the points perfectly.
    return minimize(lambda w: _losses(w, x, shares).mean() + 1e-5 * w @ w, np.zeros(2)).x


def fit(probed: Sequence[ProbedProblem], threshold: float) -> Fit | None:
    """None if there are too few problems, or nothing to tell apart."""
    table = points(probed)
    shares = np.array([point.hit_share for point in table])
    problems = np.unique([point.problem for point in table], return_inverse=True)[1]
    if len(set(problems)) < FOLDS or np.ptp(shares) == 0:
        return None
    columns = {I_EFF: np.log1p([point.i_eff for point in table])}
    for name in table[0].others:
        values: list[Any] = [point.others[name] for point in table]
        if None not in values:
            columns[name] = np.log1p(values)
    losses = {name: _held_out_losses(x, shares, problems) for name, x in columns.items()}

    seen = columns[I_EFF]
    intercept, slope = map(float, _fit(seen, shares))
    crossing = (np.log(threshold / (1 - threshold)) - intercept) / slope if slope < 0 else np.inf
    return Fit(
        points=len(table),
        intercept=intercept,
        slope=slope,
        threshold_nats=float(np.expm1(crossing)) if seen.min() <= crossing <= seen.max() else None,
        predictors={
            name: Predictor(
                held_out_loss=float(own.mean()),
                over_i_eff=mean_interval((own - losses[I_EFF]).tolist()),
            )
            for name, own in losses.items()
        },
    )


def _held_out_losses(x: Any, shares: Any, problems: Any) -> Any:
    """The mean loss on each problem, under a fit to the folds that do not hold it."""
    held_out = np.empty(len(x))
    for fold in range(FOLDS):
        test = problems % FOLDS == fold
        held_out[test] = _losses(_fit(x[~test], shares[~test]), x[test], shares[test])
    return np.bincount(problems, held_out) / np.bincount(problems)
