"""Does I_eff predict reach? Logistic fits of hit rate, judged on problems that they did not see.

A point is one stage of one problem, and its predictors describe the guidance that is still missing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from secot.evaluation.statistics import mean_interval
from secot.files import Row

FOLDS = 5
PREDICTORS = ("constant", "I_eff", "I_eff over legal moves", "steps", "tokens", "distance")


def points(rows: Sequence[Row]) -> list[Row]:
    found = []
    for number, row in enumerate(rows):
        for stage in row["stages"]:
            given, legal = stage["guidance_steps"], row["i_eff_legal_steps"]
            # A stage whose guidance already lies within the radius has nothing to predict.
            if given < row["steps"] and 0 not in stage["hit_steps"]:
                found.append(
                    {
                        "problem": number,
                        "hits": stage["hit"]["correct"],
                        "rollouts": stage["hit"]["count"],
                        "constant": 0,
                        "I_eff": sum(row["i_eff_steps"][given:]),
                        "I_eff over legal moves": legal and sum(legal[given:]),
                        "steps": row["steps"] - given,
                        "tokens": sum(row["tokens_steps"][given:]),
                        "distance": row["distances"][given],
                    }
                )
    return found


def _losses(weights: Any, x: Any, shares: Any) -> Any:
    logits = weights[0] + weights[1] * x
    return np.logaddexp(0, logits) - shares * logits


def _fit(x: Any, shares: Any) -> Any:
    from scipy.optimize import minimize

    # The faint penalty keeps the fit finite where a predictor separates the points perfectly.
    return minimize(lambda w: _losses(w, x, shares).mean() + 1e-5 * w @ w, np.zeros(2)).x


def fit(rows: Sequence[Row], threshold: float) -> Row | None:
    """None if there are too few problems, or nothing to tell apart."""
    table = points(rows)
    shares = np.array([point["hits"] / point["rollouts"] for point in table])
    problems = np.unique([point["problem"] for point in table], return_inverse=True)[1]
    if len(set(problems)) < FOLDS or np.ptp(shares) == 0:
        return None
    by_problem, curves = {}, {}
    for name in PREDICTORS:
        if any(point[name] is None for point in table):
            continue
        x = np.log1p([point[name] for point in table])
        held_out = np.empty(len(table))
        for fold in range(FOLDS):
            test = problems % FOLDS == fold
            held_out[test] = _losses(_fit(x[~test], shares[~test]), x[test], shares[test])
        by_problem[name] = np.bincount(problems, held_out) / np.bincount(problems)
        curves[name] = _fit(x, shares)
    intercept, slope = map(float, curves["I_eff"])
    crossing = (np.log(threshold / (1 - threshold)) - intercept) / slope if slope < 0 else np.inf
    seen = np.log1p([point["I_eff"] for point in table])
    return {
        "points": len(table),
        "intercept": intercept,
        "slope": slope,
        "threshold_nats": float(np.expm1(crossing))
        if seen.min() <= crossing <= seen.max()
        else None,
        "predictors": {
            name: {
                "held_out_loss": float(losses.mean()),
                "over_i_eff": mean_interval((losses - by_problem["I_eff"]).tolist()),
            }
            for name, losses in by_problem.items()
        },
    }
