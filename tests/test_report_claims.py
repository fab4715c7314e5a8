"""The report's sentences and labels, on records with single facts changed."""

import json

import pytest
from support import ROOT

from secot.records.checkpoint import Course, LogPoint, Training, ValidationPoint
from secot.records.evaluation import Summary
from secot.records.rate import percent
from secot.reporting.checks import convergence
from secot.reporting.commands import command_line
from secot.reporting.comparison import compare
from secot.reporting.findings import cautions, findings
from secot.reporting.methods import model_line
from secot.reporting.results import Method, Result

FOLDER = ROOT / "tests/format-1/eval"
STORED = Summary.read(FOLDER)
COURSE = Course(
    steps=8,
    seconds_in_last_attempt=1,
    backend="NO",
    parameters=9,
    parameters_on_rank_0=9,
    compute_dtype="float32",
)


def result(origin=None, **procedure):
    changed = STORED.but(
        origin=STORED.origin.but(**origin or {}), procedure=STORED.procedure.but(**procedure)
    )
    return Result(FOLDER, None, changed)


def said(**results):
    comparison = compare([Method(label, each) for label, each in results.items()], lambda _: None)
    return " ".join([*findings(comparison), *cautions(comparison)])


def test_unequal_conditions_are_named():
    wider = {"training_range": {"width": (2, 5), "height": (2, 4)}, "augmentations": ["B"]}
    text = said(a=[result({"augmentations": ["A"]})], b=[result(wider, metric="a majority")])
    assert "for b, a majority" in text
    assert "for b, width from 2 to 5" in text
    assert "of a was augmented, and the scores may depend on it: A." in text


def test_a_task_without_a_range_has_no_range_to_fall_short_of():
    assert "training range" not in said(a=[result({"training_range": {}})])


def test_samplings_of_one_model_are_one_seed():
    samplings = [result(seed=seed) for seed in range(3)]
    assert "rest on one seed" in said(a=samplings)
    assert model_line(Method("a", samplings)).endswith("1 seed, 3 samplings")


@pytest.mark.parametrize(
    ("rates", "losses", "answer"),
    [
        ((0.9, 0.1), (1, 1), "got worse"),
        ((), (0.1, 3), "got worse"),
        ((), (1, float("nan")), "got worse"),
        ((0.96, 0.96), (1, 0.5), "still improving"),
        ((0.5, 0.5), (1, 0.5), "overfitting"),
    ],
)
def test_how_training_ended(rates, losses, answer):
    points = [
        ValidationPoint(step=n, count=99, rate=r, low=r - 0.05, high=r + 0.03)
        for n, r in enumerate(rates)
    ]
    checkpoint = STORED.procedure.checkpoint.but(validation=points, examples=2)
    curve = [LogPoint(step=n, loss=loss) for n, loss in enumerate([9, 9, *losses])]
    training = Training(
        command="sft", settings={}, course=COURSE.but(examples_per_step=1), curve=curve
    )
    assert (
        convergence(Method("a", [result(checkpoint=checkpoint, training=training)])).answer
        == answer
    )


def test_an_export_of_the_starting_weights_is_named():
    points = [
        ValidationPoint(step=step, count=99, rate=rate, low=rate - 0.05, high=rate + 0.05)
        for step, rate in enumerate((0.9, 0.2, 0.2))
    ]
    start = result(checkpoint=STORED.procedure.checkpoint.but(validation=points, step=0))
    assert "In 1 of 2 runs of a, no step of training beat" in said(a=[start, result()])
    assert convergence(Method("a", [start])).answer == "got worse"


def test_a_command_loses_its_secrets_and_nothing_else():
    options = {
        "secret_length": 6,
        "limit": None,
        "hint": "See http://a.b/c. Ready? Go",
        "api_key": "k",
    }
    line = command_line("score", {"task": "t", "answers": "a", "out": "o", "task_options": options})
    assert line.endswith(json.dumps(options | {"api_key": "<removed>"}) + "'")


def test_only_all_is_a_hundred_percent():
    assert [percent(n / 30_000) for n in (0, 10, 29_990, 30_000)] == [
        "0.0",
        "<0.1",
        ">99.9",
        "100.0",
    ]
