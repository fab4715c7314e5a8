from collections import Counter
from itertools import pairwise
from random import Random

import pytest
from support import document, gsm8k_source, rows, run

from secot.data.splits import split_problems
from secot.decoding.bootstrap import Bootstrapper, BootstrapSettings
from secot.decoding.stepper import Proposals, Stepper
from secot.engines.transformers_engine import TransformersEngine
from secot.errors import UserError
from secot.scratch.tiny import TinyShape, tiny_codec
from secot.study.cell import schedule_study
from secot.study.design import Design
from secot.tasks import load_task
from secot.traces.format import TraceFormat
from secot.traces.parser import parse_trace


@pytest.fixture(scope="module")
def sums(once):
    """Settings for GSM8K-like problems, with a tiny proposer that half knows them."""

    def train(folder):
        data = run(
            "data",
            task="gsm8k",
            trace="cot",
            task_options=gsm8k_source(folder),
            out=folder / "data",
        )
        run(
            "sft",
            config="configs/sft/tiny.yaml",
            dataset_name=data,
            output_dir=folder / "model",
            max_steps=60,
            validation_count=0,
            candidates=1,
        )

    folder = once("sums", train)
    return {
        "task": "gsm8k",
        "task_options": {"source": str(folder)},
        "proposer": folder / "model",
        "count": 6,
        "step_tokens": 40,
    }


@pytest.mark.parametrize("order", ["reward", "gold-first"])
def test_the_gold_path_survives_the_narrowest_beam_and_duplicates_go(sums, tmp_path, order):
    task = load_task("gsm8k")
    for row in rows(run("data", beam=1, order=order, out=tmp_path, **sums) / "train.jsonl"):
        steps = parse_trace(row["completion"][0]["content"])
        for step, gold in zip(steps, task.gold(task.parse(row["problem"])), strict=True):
            actions = [line.action for line in step.lines]
            assert gold.action in actions[: 1 if order == "gold-first" else None]
            assert len({task.meaning(action) for action in actions}) == len(actions)
    found = document(tmp_path / "card.json")["bootstrap"]
    assert found["branches_per_step"] > 1.3
    assert (found["gold_position"] == {"1": 1}) == (order == "gold-first")
    assert run("score", task="gsm8k", answers=tmp_path / "train.jsonl", out=tmp_path / "score")
    assert document(tmp_path / "score/summary.json")["correct"] == 6


class EveryMove(Stepper):
    """Stands in for a model that proposes each move of one space, and rates them at random."""

    space = None

    def propose(self, prompt, path, samples, seed):
        yield from ()
        moves = self.space.moves(path[-1].state if path else self.space.root)
        return Proposals(list(moves), Counter(self.task.meaning(m.action) for m in moves))

    def judge(self, problem, paths, question, words):
        yield from ()
        return [[Random(str(path)).random()] for path in paths]

    def likelihoods(self, prompt, paths):
        yield from ()
        return [0.0] * len(paths)


def test_states_are_expanded_in_the_order_that_the_last_step_wrote_them():
    task, codec = load_task("prontoqa"), tiny_codec([], [], TinyShape())
    trace_format = TraceFormat().resolve(task)
    bootstrapper = Bootstrapper(None, codec, task, trace_format, BootstrapSettings(), [], 0)
    bootstrapper.stepper = EveryMove(codec, task, trace_format, 1, 1)
    trees = []
    for problem, _ in split_problems(task, "10-hops", 0, range(3)):
        bootstrapper.stepper.space = problem.theory
        trees += bootstrapper.trees([problem])
    pairs = [pair for tree in trees for pair in pairwise(tree.steps)]
    assert sum(len(step) > 1 and len(following) > 1 for step, following in pairs) > 3
    for step, following in pairs:
        written = iter(branch.state for expansion in step for branch in expansion.branches)
        assert all(expansion.state in written for expansion in following)  # A subsequence.


@pytest.mark.parametrize(
    ("task", "one", "same", "other"),
    [
        ("gsm8k", "So 3*4=<<3*4=12>>12.", "It makes <<4*3=12.0>>12 pears", "So 3+4=<<3+4=7>>7."),
        ("game24", "4 * 6 = 24", "6 * 4 = 24", "6 + 4 = 10"),
        ("prontoqa", "Every cat is a feline.", "Cats are felines.", "Cats are not felines."),
    ],
)
def test_duplicates_are_told_by_meaning(task, one, same, other):
    meaning = load_task(task).meaning
    assert meaning(one) == meaning(same) != meaning(other)


def test_problems_advance_in_batches_and_a_resumed_run_asks_nothing_twice(
    sums, tmp_path, monkeypatch
):
    generate, batches = TransformersEngine._generate, []

    def watched(engine, requests):
        batches.append(requests)
        if len(batches) == 3:
            raise KeyboardInterrupt
        return generate(engine, requests)

    unbroken = run("data", out=tmp_path / "unbroken", **sums)
    monkeypatch.setattr(TransformersEngine, "_generate", watched)
    with pytest.raises(KeyboardInterrupt):
        run("data", out=tmp_path / "broken", **sums)
    resumed = run("data", out=tmp_path / "broken", **sums)
    assert (resumed / "train.jsonl").read_bytes() == (unbroken / "train.jsonl").read_bytes()
    assert len({request.prompt for request in batches[0]}) == 6
    assert batches[3:] == batches[2:3]


def test_a_model_can_propose_where_moves_could_be_listed(trained, tmp_path):
    options = document(trained("cot") / "secot.json")["task_options"]
    run(
        "data",
        task="gridworld",
        task_options=options,
        direction="forward",
        proposer=trained("cot"),
        count=3,
        temperature=1.5,
        out=tmp_path,
    )
    assert document(tmp_path / "card.json")["bootstrap"]["duplicate_share"] > 0


def proposed_by(method, out):
    methods = {"cot": {"data": {"trace": "cot"}}, "proposed": {"data": {"proposer": method}}}
    study = {"tasks": {"prontoqa": {}}, "sft": {"model_name_or_path": "tiny"}, "methods": methods}
    return schedule_study(Design.of(study, "study"), out).links


def test_in_a_study_another_method_can_be_the_proposer(tmp_path):
    links = proposed_by("cot", tmp_path)
    assert links["data/proposed"].values["proposer"] == str(links["models/cot"].folder)
    assert links["data/proposed"].needs == [links["models/cot"]]
    with pytest.raises(UserError, match=r"proposed\.data\.proposer: 'proposed' leads in a circle"):
        proposed_by("proposed", tmp_path)
