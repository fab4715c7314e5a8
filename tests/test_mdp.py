import json
from fractions import Fraction
from itertools import product
from math import exp

import numpy as np
import pytest
from support import refused, run

from secot.reach.mdp import Mdp
from secot.reach.splitting import split_mdp


@pytest.mark.parametrize(
    ("dims", "branching", "temperature", "horizon", "distance", "expected"),
    [
        (6, 4, 1, 80, 2, 0.211752),
        (6, 4, 1, 80, 4, 0.0478132),
        (4, 3, 1, 60, 2, 0.564644),
        (5, 4, 0.5, 60, 3, 0.0115488),
    ],
)
def test_reference_values(capsys, dims, branching, temperature, horizon, distance, expected):
    run(
        "mdp",
        "--json",
        dims=dims,
        branching=branching,
        temperature=temperature,
        horizon=horizon,
        distance=distance,
    )
    assert json.loads(capsys.readouterr().out)["hit_probability"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("dims", "branching", "temperature", "radius"), [(3, 3, 1, 1), (4, 2, 5, 0), (3, 4, 0.5, 1)]
)
def test_against_the_full_transition_matrix(dims, branching, temperature, radius):
    states = list(product(range(branching), repeat=dims))
    matrix = np.zeros((len(states), len(states)))
    for (row, state), where, value in product(enumerate(states), range(dims), range(branching)):
        after = states.index((*state[:where], value, *state[where + 1 :]))
        matrix[row, after] += exp(2.5 / temperature) if value == state[where] else 1
    matrix /= matrix.sum(1, keepdims=True)
    outside = np.count_nonzero(states, axis=1) > radius
    staying = matrix[outside][:, outside]
    found = Mdp(dims, branching, temperature).describe(dims, 30, radius)
    assert {key: value for key, value in found.items() if "log10" not in key} == pytest.approx(
        {
            "hit_probability": 1 - np.linalg.matrix_power(staying, 30)[-1].sum(),
            "spectral_gap": 1 - np.sort(np.abs(np.linalg.eigvals(matrix)))[-2],
            "target_mass": 1 - outside.mean(),
            "expected_hitting_time": np.linalg.inv(np.eye(len(staying)) - staying)[-1].sum(),
        }
    )


def test_against_a_simulator():
    mdp, random = Mdp(6, 4, 1), np.random.default_rng(0)
    states = np.tile([1, 2, 3, 0, 0, 0], (20_000, 1))
    hit = np.zeros(len(states), bool)
    for _ in range(80):
        mdp.walk(states, random)
        hit |= np.count_nonzero(states, axis=1) <= 1
    assert hit.mean() == pytest.approx(mdp.hit_probability(3, 80), abs=0.006)


def test_tiny_probabilities_keep_their_digits():
    keep = Fraction(exp(2.5))
    change, law = 1 / (40 * (keep + 7)), {20: Fraction(1)}
    for _ in range(100):
        after = dict.fromkeys(range(1, 42), 0) | {1: law.pop(1, 0)}
        for k, mass in law.items():
            closer, away = k * change, (40 - k) * 7 * change
            for target, chance in ((k - 1, closer), (k + 1, away), (k, 1 - closer - away)):
                after[target] += Fraction(float(mass * chance))
        law = {k: mass for k, mass in after.items() if mass}
    assert 1e-27 < law[1] < 1e-25
    assert Mdp(40, 8, 1).hit_probability(20, 100) == pytest.approx(float(law[1]), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("mdp", "distance", "horizon"), [(Mdp(12, 4, 1), 10, 80), (Mdp(20, 4, 1), 6, 60)]
)
def test_splitting_finds_one_in_a_million_for_under_a_hundredth_of_the_steps(
    mdp, distance, horizon
):
    exact = mdp.hit_probability(distance, horizon)
    assert 2e-7 < exact < 5e-6
    runs = [split_mdp(mdp, distance, horizon, 1, 800, 4, seed) for seed in range(10)]
    assert sum(exact / 2 < found["estimate"] < exact * 2 for found in runs) >= 9
    assert sum(found["low"] <= exact <= found["high"] for found in runs) >= 8
    assert max(found["steps"] for found in runs) < 0.01 * 6 * horizon / exact


def test_the_papers_tables_and_figures(tmp_path):
    run("mdp", "--paper", out=tmp_path)
    for number in range(1, 6):
        assert (tmp_path / f"figures/mdp-figure-{number}.pdf").exists()
        assert "published" in (tmp_path / f"tables/mdp-table-{number}.csv").read_text()
    for line in (tmp_path / "tables/mdp-table-2.csv").read_text().splitlines()[1:]:
        assert line.split(",")[1] == line.split(",")[2]


def test_impossible_settings():
    options = {"branching": 3, "temperature": 1, "horizon": 10**9}
    refused("distance cannot exceed", "mdp", dims=2, distance=3, **options)
    refused("more than 2,000 distances", "mdp", dims=10**5, distance=3, **options)
    refused("dims is required", "mdp", **options)
