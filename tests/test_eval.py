import re
import shutil
from collections import Counter
from contextlib import suppress

import pytest
import torch
from support import SMALL, WORLD, document, gsm8k_source, refused, rows, run, save

from secot.decoding.driver import drive
from secot.decoding.greedy import Answer
from secot.engines.opening import open_engine
from secot.engines.transformers_engine import TransformersEngine
from secot.errors import Interrupted
from secot.evaluation.room import Limits, room_for
from secot.evaluation.run import EvalSettings
from secot.evaluation.setup import Setup
from secot.files import write_json
from secot.models.codec import Codec
from secot.tasks import load_task
from secot.tasks.gridworld.moves import read_moves
from secot.tasks.gridworld.world import GridSpace
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion


def evaluated(model, out, **options):
    run("eval", model=model, out=out, **options)
    return rows(out / "samples.jsonl"), document(out / "summary.json")


@pytest.mark.parametrize("trace", ["direct", "cot", "se-cot", "se-cot-tree"])
def test_the_model_alone_is_enough_to_use_a_checkpoint_rightly(trained, data, tmp_path, trace):
    samples, summary = evaluated(trained(trace), tmp_path, problems=data(trace) / "train.jsonl")
    gold = [row["completion"][0]["content"] for row in rows(data(trace) / "train.jsonl")]
    assert [row["completion"] for row in samples] == gold
    assert (summary["correct"], summary["method"], summary["seen_in_training"]) == (8, trace, 8)


def test_a_short_budget_cuts_answers_off(trained, data, tmp_path):
    for trace in ("se-cot", "se-cot-tree"):
        options = {"problems": data(trace) / "train.jsonl", "max_new_tokens": 12}
        _, summary = evaluated(trained(trace), tmp_path / trace, **options)
        assert (summary["cut_off"]["correct"], summary["wrong"]["correct"]) == (8, 0)


def test_a_budget_ratio_stops_a_rambling_model_and_spares_a_right_one(
    trained, data, base, tmp_path
):
    options = {"problems": data("cot") / "train.jsonl", "budget_ratio": 1}
    assert evaluated(trained("cot"), tmp_path / "right", **options)[1]["correct"] == 8
    samples, summary = evaluated(base, tmp_path / "rambling", task="gridworld", **options)
    assert summary["cut_off"]["correct"] > 0
    assert max(row["completion_tokens"] for row in samples) < 400


def test_an_untrained_model_scores_nothing_in_tree_mode(data, tmp_path):
    options = {"max_steps": 1, "learning_rate": 0, "validation_count": 0}
    model = run(
        "sft",
        model_name_or_path="tiny",
        dataset_name=data("se-cot-tree"),
        output_dir=tmp_path / "model",
        **options,
    )
    _, summary = evaluated(
        model, tmp_path / "eval", problems=data("se-cot-tree") / "train.jsonl", block_tokens=40
    )
    assert summary["correct"] == 0


@pytest.mark.parametrize(("trace", "options"), [("se-cot-tree", {}), ("cot", {"method": "tot"})])
def test_search_at_test_time_never_asks_the_rules(
    trained, data, tmp_path, monkeypatch, trace, options
):
    from secot.evaluation.run import Evaluator

    settings = EvalSettings(
        model=str(trained(trace)), problems=data(trace) / "train.jsonl", out=tmp_path, **options
    )
    setup = Setup.of(settings, None, 0)
    with open_engine(settings.model, settings) as engine, monkeypatch.context() as patch:
        evaluator = Evaluator(settings, setup, engine.context)
        problems = [evaluator._pose(item) for item in setup.items]
        patch.delattr(GridSpace, "moves")
        patch.setattr(setup.task, "check", None)
        found = drive(engine, [evaluator._decode(posed) for posed in problems])
    for item, ([answer], cost) in zip(setup.items, found, strict=True):
        assert setup.task.check(item.problem, setup.task.find_answer(answer.text)).failure is None
        assert cost.calls > 2


def test_voting_and_pass_at_k_can_be_recomputed_from_the_samples(trained, data, tmp_path):
    options = {
        "problems": data("direct") / "train.jsonl",
        "samples": 8,
        "temperature": 1.5,
        "max_new_tokens": 20,
    }
    samples, summary = evaluated(trained("direct"), tmp_path / "a", method="pass@k", **options)
    marks = [[attempt["correct"] for attempt in row["attempts"]] for row in samples]
    assert summary["pass_at"]["8"]["correct"] == sum(map(any, marks))
    assert 0 < summary["pass_at"]["1"]["rate"] == pytest.approx(sum(map(sum, marks)) / 64)
    assert summary["pass_at"]["1"]["rate"] < 1
    assert summary["correct"] == sum(row[0] for row in marks)
    voted, _ = evaluated(trained("direct"), tmp_path / "b", method="self-consistency", **options)
    for row in voted:
        texts = Counter(a["completion"] for a in row["attempts"] if a["failure"] != "cut off")
        text, votes = texts.most_common(1)[0]
        chosen, commonest = (
            read_moves(re.sub("</?answer>", "", t)) for t in (row["completion"], text)
        )
        assert votes <= 4 or chosen == commonest
        assert row["calls"] == 8
    other, _ = evaluated(trained("direct"), tmp_path / "c", method="pass@k", seed=1, **options)
    assert (
        [r["attempts"] for r in voted]
        == [r["attempts"] for r in samples]
        != [r["attempts"] for r in other]
    )


def test_shots_come_from_training_and_never_from_the_problems(base, tmp_path):
    settings = EvalSettings(
        model=str(base),
        task="gridworld",
        task_options=SMALL,
        splits=["train"],
        count=6,
        shots=4,
        out=tmp_path,
    )
    setup = Setup.of(settings, None, 0)
    asked = {setup.task.prompt(item.problem)[0]["content"] for item in setup.items}
    assert len(setup.examples) == 8
    assert not asked & {message["content"] for message in setup.examples}


@pytest.mark.parametrize("task", ["gridworld", "game24", "gsm8k", "prontoqa"])
@pytest.mark.parametrize("method", ["single", "self-consistency", "pass@k", "tot"])
def test_every_method_runs_on_every_task(base, tmp_path, task, method):
    options = {
        "gridworld": SMALL,
        "gsm8k": gsm8k_source(tmp_path),
        "prontoqa": {"train_hops": 1, "test_hops": 2},
    }
    tot = {"step_tokens": 6, "max_depth": 2, "proposals": 2}
    [row], _ = evaluated(
        base,
        tmp_path / "out",
        task=task,
        task_options=options.get(task, {}),
        method=method,
        allow_unused=["samples", "tot"],
        shots=1,
        samples=2,
        tot=tot,
        sizes={"test": 1},
        max_new_tokens=8,
    )
    assert row["failure"] in ("cut off", "unparsable")
    assert row["calls"] >= (1 if method == "single" else 2)
    assert row["seconds"] > 0 < row["prompt_tokens"]


def test_a_prompt_over_the_context_is_an_error(base, tmp_path):
    walls = [[x, y] for x in range(3, 40) for y in range(40)]
    problems = save(
        tmp_path / "p.jsonl", [WORLD | {"world_size_x": 40, "world_size_y": 40, "wall": walls}]
    )
    refused(
        "context holds 2,048",
        "eval",
        model=base,
        task="gridworld",
        problems=problems,
        out=tmp_path / "out",
    )


def test_a_checkpoint_cannot_make_us_import_a_module(trained, tmp_path):
    model = shutil.copytree(trained("cot"), tmp_path / "model")
    record = model / "secot.json"
    record.write_text(record.read_text().replace('"gridworld"', '"antigravity:Task"'))
    refused("add --task antigravity:Task", "eval", model=model, out=tmp_path / "out")


def test_problems_that_cannot_fit_are_counted_and_set_a_ceiling(base, tmp_path, capsys):
    short = shutil.copytree(base, tmp_path / "short")
    write_json(
        short / "config.json", document(base / "config.json") | {"max_position_embeddings": 600}
    )
    options = {"task": "gridworld", "task_options": SMALL, "sizes": {"test": 12}, "shots": 0}
    samples, summary = evaluated(short, tmp_path / "eval", trace="se-cot", **options)
    task, codec = load_task("gridworld", SMALL), Codec.load(str(base))
    trace_format = TraceFormat(trace="se-cot").resolve(task)
    traces = [gold_completion(task, task.parse(row["problem"]), trace_format) for row in samples]
    rooms = [600 - row["prompt_tokens"] for row in samples]
    over = sum(len(codec.completion_ids(t)) > room for t, room in zip(traces, rooms, strict=True))
    assert 0 < summary["cannot_fit"] == over < 12
    assert (summary["budget"]["least"], summary["max_new_tokens"]) == (min(rooms), max(rooms))
    ceiling = f"ceiling {1000 * (12 - over) // 12 / 10}%"
    printed = capsys.readouterr().out
    assert f"within {min(rooms)} to {max(rooms)} tokens" in printed
    assert ceiling in printed
    again = run(
        "score", task="gridworld", answers=tmp_path / "eval/samples.jsonl", out=tmp_path / "again"
    )
    assert document(again / "summary.json")["cannot_fit"] == over
    report = run("report", tmp_path / "eval", again, out=tmp_path / "report")
    for name in ("success", "score-reached", "differences", "runs"):
        for file in (tables := list(report.glob(f"tables/*{name}.*"))):
            assert ceiling.rstrip("%") in file.read_text()
        assert len(tables) == 3


def test_a_tree_mode_block_that_exceeds_its_budget_cannot_fit(trained, data, tmp_path):
    options = {"problems": data("se-cot-tree") / "train.jsonl"}
    for tokens, misfits in ((5, 8), (64, 0)):
        out = tmp_path / str(tokens)
        _, summary = evaluated(trained("se-cot-tree"), out, block_tokens=tokens, **options)
        assert summary["cannot_fit"] == summary["cut_off"]["correct"] == misfits


def test_a_search_that_is_stopped_inside_a_chunk_asks_nothing_twice(trained, tmp_path, monkeypatch):
    asked, real = [], TransformersEngine._generate

    def counted(engine, requests):
        asked.extend(requests)
        return real(engine, requests)

    monkeypatch.setattr(TransformersEngine, "_generate", counted)
    options = {"sizes": {"test": 3}, "method": "tot", "tot": {"max_depth": 3, "value": "judge"}}
    unbroken, _ = evaluated(trained("cot"), tmp_path / "unbroken", **options)
    once, stops = len(asked), 0
    monkeypatch.setenv("SECOT_STOP_FILE", str(tmp_path))
    while not (tmp_path / "broken/summary.json").exists():
        with suppress(Interrupted):
            broken, _ = evaluated(trained("cot"), tmp_path / "broken", **options)
        stops += 1
        assert stops < 20
    assert stops > 3
    assert len(asked) == 2 * once
    assert [row["completion"] for row in broken] == [row["completion"] for row in unbroken]


def test_a_job_that_was_given_gpus_never_runs_on_the_cpu(trained, data, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU that torch can use")
    model, folder = trained("cot"), data("cot")
    training = {"model_name_or_path": model, "dataset_name": folder, "output_dir": tmp_path / "out"}
    for name, value in (("SLURM_GPUS_ON_NODE", "8"), ("CUDA_VISIBLE_DEVICES", "0")):
        monkeypatch.setenv(name, value)
        cause = rf"given GPUs \({name}={value}\), but torch"
        refused(cause, "eval", model=model, count=1, out=tmp_path / "out")
        refused(cause, "sft", **training)
        refused(cause, "grpo", **training)
    run("check", **training)


def test_rescoring_keeps_what_was_seen_and_what_was_trained(trained, data, tmp_path):
    options = {"problems": data("cot") / "train.jsonl", "trace": "se-cot"}
    _, summary = evaluated(trained("cot"), tmp_path / "eval", **options)
    assert summary["format"]["trace"] == "cot"
    for name, seen in (("eval/samples.jsonl", 8), (data("cot") / "train.jsonl", None)):
        out = run("score", task="Gridworld", answers=tmp_path / name, out=tmp_path / str(seen))
        again = document(out / "summary.json")
        assert again["seen_in_training"] == seen
        assert again["task_options"]["train_size"] == 4


def test_a_problem_below_the_training_range_is_outside_it(tmp_path):
    answers = save(tmp_path / "a.jsonl", [{"problem": {"numbers": [2, 3, 4]}, "completion": ""}])
    summary = document(
        run("score", task="game24", answers=answers, out=tmp_path / "o") / "summary.json"
    )
    assert [summary["figures"][name]["count"] for name in ("inside", "outside")] == [0, 1]


def test_unreadable_answers_do_not_vote(base, tmp_path):
    from secot.evaluation.run import Evaluator

    options = {"task": "prontoqa", "count": 1, "method": "self-consistency"}
    settings = EvalSettings(model=str(base), out=tmp_path, **options)
    setup = Setup.of(settings, None, 0)
    evaluator = Evaluator(settings, setup, 10**6)
    words = ("yes", "no", "unknown", "true", "true")
    answers = [Answer(f"<answer>{word}</answer>", False, 1) for word in words]
    assert "true" in evaluator.judge.majority(setup.items[0], answers).text


def test_a_report_names_an_unfinished_run(trained, tmp_path, monkeypatch):
    evaluated(trained("cot"), tmp_path / "runs/seed0", count=2, max_new_tokens=5)
    monkeypatch.setenv("SECOT_STOP_FILE", str(tmp_path))
    with pytest.raises(Interrupted):
        evaluated(trained("cot"), tmp_path / "runs/seed1", count=2, max_new_tokens=5)
    refused("seed1 is unfinished", "report", tmp_path / "runs", out=tmp_path / "report")


def test_a_task_without_a_solver_is_evaluated_with_no_ceiling(base, tmp_path, monkeypatch):
    (tmp_path / "echo.py").write_text(
        "from secot.tasks import Task, Verdict, user\n"
        "class Echo(Task):\n"
        "    def parse(self, row): return row['word']\n"
        "    def dump(self, problem): return {'word': problem}\n"
        "    def prompt(self, problem): return user(problem)\n"
        "    def check(self, problem, answer): return Verdict()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {"task": "echo:Echo", "problems": save(tmp_path / "p.jsonl", [{"word": "a"}])}
    _, summary = evaluated(base, tmp_path / "out", max_new_tokens=3, **options)
    assert (summary["count"], summary["cannot_fit"]) == (1, None)


def test_tree_mode_needs_room_for_the_states_that_a_narrowed_trace_leaves_out(base):
    task, codec = load_task("game24"), Codec.load(str(base))
    trace_format, puzzle = (
        TraceFormat(trace="se-cot-tree").resolve(task),
        task.parse({"numbers": [4, 9, 10, 13]}),
    )
    narrowed = len(codec.encode(gold_completion(task, puzzle, trace_format)))
    fits = [
        room_for(codec, task, puzzle, trace_format, 0, Limits(9999, n, 9999, None)).fits
        for n in (narrowed, 10**6)
    ]
    assert fits == [False, True]
