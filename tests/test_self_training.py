import pytest
from support import (
    SMALL,
    SUMS,
    document,
    gsm8k_source,
    refused,
    rows,
    run,
    save,
    self_training_study,
)

from secot.data.splits import split_problems
from secot.errors import UserError
from secot.evaluation.statistics import rate
from secot.records.evaluation import Summary
from secot.records.rounds import Round, Rounds, SizeRate
from secot.reporting.results import Result, comparisons
from secot.reporting.rounds import SelfTraining, rounds_section, run_of, to_compare
from secot.self_training import frontier
from secot.self_training.problems import Problems
from secot.self_training.settings import RoundSettings
from secot.study.cell import schedule_study
from secot.study.design import Design
from secot.tasks import content_key, grade, load_task

TRAINING = {"max_steps": 2, "learning_rate": 1e-4, "candidates": 1}


def settings(**values):
    return RoundSettings.of({"model": "m", "out": "o"} | values)


def measured(*percents, first=2):
    return [SizeRate(size=size, success=rate(p, 100)) for size, p in enumerate(percents, first)]


def history(*scores):
    facts = {"model_hashes": [], "training_range": None, "validation": [], "mistakes": {}}
    return [Round(number=n, score=score, **facts) for n, score in enumerate(scores)]


def keys(task, items):
    return {content_key(task, item.problem) for item in items}


@pytest.mark.parametrize(
    ("name", "options", "size", "sizes"),
    [
        ("gridworld", SMALL | {"family": "mixed"}, 4, [2, 3, 4, 5]),
        ("prontoqa", {"train_hops": 1, "test_hops": 3}, 3, [1, 2, 3]),
        ("examples.jugs:Jugs", {}, 12, list(range(3, 16))),
    ],
)
def test_problems_have_their_size_and_are_never_test_problems(name, options, size, sizes):
    task = load_task(name, options)
    problems = Problems(task, settings())
    train, validation = (problems.of_size(size, side, 40, 1) for side in ("train", "validation"))
    tests = {content_key(task, p) for p, _ in split_problems(task, "test", 0, range(150))}
    assert problems.sizes == sizes
    assert len(keys(task, train)) == len(train) == 40
    assert {max(task.features(item.problem)[a] for a in task.axes) for item in train} == {size}
    assert not keys(task, train) & keys(task, validation)
    assert validation and not tests & keys(task, train + validation)


def test_a_file_of_test_problems_is_held_out_too(tmp_path):
    task = load_task("gridworld", SMALL)
    every = Problems(task, settings(largest=2)).of_size(2, "train", 100, 0)
    file = save(tmp_path / "test.jsonl", [task.dump(every[0].problem)])
    rest = Problems(task, settings(held_out=[file])).of_size(2, "train", 100, 0)
    assert keys(task, rest) == keys(task, every[1:])


def test_a_file_to_train_on_gives_no_test_problem_and_no_known_one_to_validation(tmp_path):
    task = load_task("gridworld", SMALL)
    splits = {
        split: [problem for problem, _ in split_problems(task, split, 0, range(30))]
        for split in ("train", "validation", "test")
    }
    file = save(tmp_path / "all.jsonl", [task.dump(p) for each in splits.values() for p in each])
    due = {split: {content_key(task, p) for p in each} for split, each in splits.items()}
    problems = Problems(task, settings(problems=file), trained_on=[known := min(due["validation"])])
    assert keys(task, problems.of_size(0, "train", 99, 0)) == due["train"]
    assert keys(task, problems.of_size(0, "validation", 99, 0)) == due["validation"] - {known}
    assert problems.left_out == 30


def test_a_fixed_list_of_problems_gives_plain_expert_iteration(tmp_path):
    task = load_task("gsm8k", gsm8k_source(tmp_path))
    problems = Problems(task, settings())
    questions = {task.dump(i.problem)["question"] for i in problems.of_size(0, "train", 99, 0)}
    assert (problems.sizes, problems.axes) == ([0], [])
    assert questions and questions < {row["question"] for row in SUMS[:34]}


@pytest.mark.parametrize(
    ("percents", "is_first", "sampled"),
    [
        ((100, 97, 80, 30, 5, 0), False, [4, 5]),
        ((100, 97, 80, 30, 5, 0), True, [2, 3, 4, 5]),
        ((100, 100, 0, 0), False, [3, 4]),
        ((0, 4, 0), False, [3]),
    ],
)
def test_sampling_is_just_within_reach(percents, is_first, sampled):
    assert frontier.sizes_to_sample(measured(*percents), settings(), is_first) == sampled


def test_measuring_goes_on_until_two_sizes_in_a_row_are_out_of_reach():
    def after(*percents):
        return frontier.sizes_to_measure_next(range(2, 21), measured(*percents), 4, 0.1)

    assert after() == [2, 3, 4, 5, 6]
    assert after(100, 100, 90, 5, 20) == after(100, 100, 90, 20, 5) == [7, 8]
    assert after(100, 100, 90, 5, 0) == after(*[100] * 19) == []


@pytest.mark.parametrize(
    ("scores", "stops"),
    [
        ((0.3, 0.2), False),
        ((0.3, 0.2, 0.304), True),
        ((0.3, 0.2, 0.31), False),
        ((0.3, 0.4, 0.35, 0.4), True),
        ((1.0,), True),
    ],
)
def test_rounds_stop_when_they_no_longer_gain(scores, stops):
    assert bool(frontier.reason_to_stop(history(*scores), settings())) == stops


@pytest.fixture(scope="module")
def two_rounds(once, trained, known_worlds):
    def fill(out):
        options = {"problems": known_worlds, "max_new_tokens": 90, "samples": 2}
        run("round", model=trained("cot"), out=out / "first", **options)
        paths = {"dataset_name": out / "first", "output_dir": out / "model"}
        run("sft", model_name_or_path=trained("cot"), **paths, **TRAINING)
        run("round", model=out / "model", earlier=out / "first", out=out / "second", **options)

    return once("two-rounds", fill)


def test_a_round_trains_on_accepted_samples_and_those_of_earlier_rounds(two_rounds):
    task = load_task("gridworld", SMALL)
    first, second = (rows(two_rounds / name / "accepted.jsonl") for name in ("first", "second"))
    written = {row["id"]: row["completion"] for row in first + second}
    training = rows(two_rounds / "second/train.jsonl")
    assert len(training) == len(second) + min(len(first), len(second)) > 8
    for row in training:
        assert row["completion"][0]["content"] == written[row["id"]]
        assert grade(task, task.parse(row["problem"]), written[row["id"]])
    files = ("first/card.json", "model/secot.json", "second/card.json")
    assert [document(two_rounds / file)["round"] for file in files] == [1, 1, 2]
    assert document(two_rounds / "second/card.json")["taught_range"]["width"][1] == 4


def test_only_the_first_round_has_worked_examples(two_rounds, known_worlds, tmp_path):
    options = {"problems": known_worlds, "max_new_tokens": 90, "samples": 2, "shots": 2}
    run("round", model=two_rounds / "model", earlier=two_rounds / "first", out=tmp_path, **options)
    assert rows(tmp_path / "accepted.jsonl") == rows(two_rounds / "second/accepted.jsonl")


def test_the_start_stays_the_best_if_no_round_beats_it(two_rounds, trained):
    assert (two_rounds / "second/best").resolve() == trained("cot").resolve()


@pytest.mark.slow
def test_the_solvers_trace_as_a_draft_changes_no_sample(trained, tmp_path):
    options = {"model": trained("cot"), "largest": 3, "count": 6, "samples": 16}
    options |= {"validation_count": 2, "max_new_tokens": 60, "temperature": 1.2}
    for draft in (True, False):
        run("round", draft=draft, out=tmp_path / str(draft), **options)
    one, other = (document(tmp_path / name / "rounds.json") for name in ("True", "False"))
    assert one == other
    assert one["history"][0]["sampling"]["tokens"] > 0


def test_tree_mode_trains_on_none_of_the_solvers_decoy_blocks(trained, known_worlds, tmp_path):
    options = {"model": trained("se-cot-tree"), "problems": known_worlds, "max_new_tokens": 400}
    options |= {"block_tokens": 30, "task_options": {"decoy_blocks": 2, "decoys": 9}}
    refused("tree mode decodes greedily", "round", samples=2, out=tmp_path, **options)
    run("round", out=tmp_path, **options)
    training = rows(tmp_path / "train.jsonl")
    assert training and not any("decoy_blocks" in row for row in training)
    assert len(document(tmp_path / "card.json")["augmentations"]) == 1


def test_a_model_that_solves_nothing_stops_and_leaves_no_data_set(base, tmp_path):
    options = {"task": "gsm8k", "task_options": gsm8k_source(tmp_path / "sums", more=30)}
    run("round", model=base, count=2, max_new_tokens=3, out=tmp_path / "round", **options)
    assert document(tmp_path / "round/rounds.json")["stopped"] == "the checker accepted no sample"
    training = {"model_name_or_path": base, "output_dir": tmp_path / "model"}
    refused("wrote no data set", "sft", dataset_name=tmp_path / "round", **training)


def test_rounds_that_do_not_belong_together_are_refused(two_rounds, trained, tmp_path):
    options = {"model": trained("cot"), "out": tmp_path}
    refused("must be the one that was trained on", "round", earlier=two_rounds / "first", **options)
    refused("every round once and in order", "round", earlier=two_rounds / "second", **options)


@pytest.fixture(scope="module")
def tested(once, two_rounds, trained):
    """The start and the model of round 1, on the same problems."""

    def fill(out):
        for name, model in {"start": trained("cot"), "later": two_rounds / "model"}.items():
            run("eval", model=model, sizes={"test": 12}, max_new_tokens=20, out=out / name)

    def result(name, **changes):
        summary = Summary.read(folder / name)
        return Result(folder / name, "own", summary.but(procedure=summary.procedure.but(**changes)))

    folder = once("rounds-tested", fill)
    return result


def test_seeds_that_share_a_start_and_choose_different_rounds_are_one_method(two_rounds, tested):
    rounds = Rounds.read(two_rounds / "second")
    start, later = rounds.history
    seeds = [rounds.but(history=[start, later.but(score=1)]), rounds.but(history=[start], seed=1)]
    runs = [SelfTraining(two_rounds / str(each.seed), "own", each) for each in seeds]
    results = [tested("start"), tested("later"), tested("later"), tested("start", seed=1)]
    [[method]] = comparisons(to_compare(results, runs))
    assert [result.summary.origin.round for result in method.results] == [1, 0]


def test_a_gain_on_validation_is_put_to_the_test(two_rounds, tested):
    rounds = Rounds.read(two_rounds / "second")
    start, later = rounds.history
    own = SelfTraining(two_rounds, "own", rounds.but(history=[start, later.but(score=1)]))
    section = rounds_section("s", own, [("t", tested("start")), ("t", tested("later"))], False)
    assert "(t), that is no clear change: +0.0 (" in section.findings[-1]


def test_another_model_or_another_way_to_answer_replaces_no_result(two_rounds, tested):
    own = SelfTraining(two_rounds, "own", Rounds.read(two_rounds / "second"))
    results = [tested("start"), tested("start", metric="a vote")]
    stranger = tested("start", model_hash="other", checkpoint=None)
    assert len(to_compare([*results, stranger], [own])) == 3
    assert run_of(stranger, [own]) is None
    table = rounds_section("s", own, [("t", result) for result in results], False).exports[1]
    assert ["a vote" in row[0] for row in table.rows] == [False, True]


def test_the_report_keeps_taught_self_taught_and_unseen_sizes_apart(two_rounds, tested):
    taught, trained_on = ({"width": (2, n), "height": (2, n)} for n in (3, 4))
    rounds, result = Rounds.read(two_rounds / "second"), tested("later")
    rounds = rounds.but(axes=["width", "height"], origin=rounds.origin.but(taught_range=taught))
    result.summary = result.summary.but(origin=result.summary.origin.but(training_range=trained_on))
    section = rounds_section("s", SelfTraining(two_rounds, "own", rounds), [("t", result)], False)
    [row] = section.exports[1].rows
    sides = [max(s.features["width"], s.features["height"]) for s in result.samples]
    due = [sum(side <= 3 for side in sides), sides.count(4), sides.count(5)]
    assert [cell.count if cell else 0 for cell in row[3:6]] == due


def test_more_rounds_keep_the_earlier_ones_and_test_files_are_held_out(tmp_path, known_worlds):
    def steps(**self_training):
        study = {
            "tasks": {"gridworld": {"tests": {"mine": {"problems": str(known_worlds)}}}},
            "sft": {"config": "configs/sft/tiny.yaml"},
            "eval": {"dtype": "bfloat16"},
            "cluster": {"gpus": 8, "eval": {"gpus": 4}},
            "methods": {"own": {"self_training": self_training}},
        }
        return schedule_study(Design.of(study), tmp_path).links

    two, three = steps(rounds=2), steps(rounds=3)
    assert two["models/own_round2"].folder == three["models/own_round2"].folder
    step = two["rounds/own_round1"]
    assert (step.settings().held_out, step.settings().dtype) == ([known_worlds], "bfloat16")
    assert step.resources.gpus == 4
    with pytest.raises(UserError, match="did you mean 'rounds'"):
        steps(round=3)
    with pytest.raises(UserError, match="use problem_options"):
        steps(task_options={"family": "loops"})
    with pytest.raises(UserError, match="a server holds one model"):
        steps(server="http://127.0.0.1:1")


@pytest.mark.slow
def test_a_study_skips_the_rounds_after_the_stop(trained, known_worlds, tmp_path, capsys):
    study, out = self_training_study(trained("cot"), known_worlds, tmp_path), tmp_path / "out"
    run("study", study, out=out)
    printed = capsys.readouterr().out
    assert "stopped after 1 round, as the last round gained nothing" in printed
    assert (out / "models/own").resolve() == trained("cot").resolve()
    evaluated = {
        path.parent.name: document(path)["round"] for path in out.glob("evals/*/summary.json")
    }
    assert evaluated == {"own_round0": 0, "own_round1": 1, "own": 0}

    run("study", study, "--status", out=out)
    assert capsys.readouterr().out.count("skipped") == 5
    run("study", study, "--dry_run", out=out)
    assert "0 of 13 steps would run" in capsys.readouterr().out
    run("report", out, out=tmp_path / "again")
    assert list(tmp_path.glob("again/figures/*frontier.png"))
