"""What a folder means, what may override it, and which results count as the same."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml
from support import (
    ROOT,
    SMALL,
    WORLD,
    document,
    execute,
    graded,
    program,
    refused,
    rows,
    run,
    save,
    started,
    wait_for,
    words,
)

from secot.data.settings import DataSettings
from secot.errors import Interrupted, UserError
from secot.flags import parse_arguments
from secot.records.evaluation import Summary
from secot.records.origin import Origin, resolve
from secot.reporting.results import Result, comparisons
from secot.study.cell import schedule_study
from secot.study.design import Design, read_design
from secot.study.run import StudySettings
from secot.tasks import load_task
from secot.traces.format import TraceFormat

LEARNED = Origin(
    task="gridworld",
    task_options={"prompt": "compact", "train_size": 4},
    format=TraceFormat(trace="cot"),
)
ONE_STEP = {"max_steps": 1, "candidates": 1, "validation_count": 0}


def test_the_rule_for_what_overrides_a_record():
    origin, task = resolve([LEARNED], "GRIDWORLD", {"train_size": 6})
    assert (task.options.prompt, task.options.train_size, origin.format) == (
        "compact",
        6,
        LEARNED.format,
    )
    assert resolve([None, LEARNED], None).origin.task_options["train_size"] == 4
    assert resolve([LEARNED], "game24").origin.format is None
    with pytest.raises(UserError, match="add --task os:system"):
        resolve([Origin(task="os:system")], None)
    with pytest.raises(UserError, match="give --task"):
        resolve([None], None)


def test_a_damaged_record_is_named(tmp_path):
    out = shutil.copytree(ROOT / "tests/format-1/eval", tmp_path / "eval")
    (out / "summary.json").write_text(
        json.dumps(document(out / "summary.json") | {"count": "many"})
    )
    refused("summary.json is damaged: count", "report", out, out=tmp_path / "report")


def test_a_tasks_name_in_another_case_changes_no_figure(tmp_path):
    data = run(
        "data", task="Gridworld", task_options={"train_size": 4}, count=2, out=tmp_path / "d"
    )
    out = run("score", task="gridworld", answers=data / "train.jsonl", out=tmp_path / "score")
    assert document(out / "summary.json")["training_range"]["width"] == [2, 4]


def test_edited_traces_do_not_train_under_the_old_label(base, data, tmp_path):
    copy = shutil.copytree(data("se-cot"), tmp_path / "data")
    file, options = (
        copy / "train.jsonl",
        {"model_name_or_path": base, "dataset_name": copy, **ONE_STEP},
    )
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    run("sft", output_dir=tmp_path / "resaved", **options)
    shutil.copy(data("direct") / "train.jsonl", file)
    for command in ("check", "sft"):
        refused("has changed.*--traces", command, output_dir=tmp_path / "edited", **options)
    out = run("score", task="gridworld", answers=file, out=tmp_path / "score")
    assert document(out / "summary.json")["format"] is None


def test_a_problem_that_the_model_has_no_tokens_for_is_refused(trained, base, tmp_path):
    options = {"problems": ROOT / "tests/cases/worlds-past-19.jsonl", "out": tmp_path / "out"}
    for command in ("eval", "probe"):
        refused(r"no token for '\(32, 31\)'", command, model=trained("cot"), **options)
    run("eval", model=base, task="gridworld", max_new_tokens=2, **options)
    assert len(rows(tmp_path / "out/samples.jsonl")) == 5


def test_text_that_would_become_the_unknown_token_is_refused(base, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model = shutil.copytree(base, tmp_path / "model")
    letters = {chr(number): number for number in range(128)} | {"<unk>": 128, "</s>": 129}
    backend = Tokenizer(models.BPE(letters, [], unk_token="<unk>"))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(model)
    problems = save(tmp_path / "p.jsonl", [{"question": "What is ½ of 4?", "answer": "#### 2"}])
    refused(
        "no token for '½'",
        "eval",
        model=model,
        task="gsm8k",
        problems=problems,
        out=tmp_path / "out",
    )


def test_a_search_that_runs_dry_has_found_no_goal():
    task = load_task("gridworld")
    text = "<think>\n(2, 2)[SEP3]\n(2, 2)\nup\n(2, 1)[SEP2][SEP3]\n</think>\n<answer>\n\n</answer>"
    row = graded(task, task.parse(WORLD), text, TraceFormat(trace="se-cot-tree").resolve(task))
    assert row["failure"] == "no goal found"


def test_repeated_problems_count_once_in_an_interval(tmp_path):
    gold = rows(run("data", task="gridworld", count=10, out=tmp_path / "data") / "train.jsonl")
    answers = [row if n < 5 else row | {"completion": "?"} for n, row in enumerate(gold)] * 32
    out = run(
        "score", task="gridworld", answers=save(tmp_path / "a.jsonl", answers), out=tmp_path / "out"
    )
    assert str(Summary.read(out).overall) == "50.0% (23.7 to 76.3)"


@pytest.mark.parametrize(
    ("first", "second", "seeds"),
    [
        ({}, {"seed": 1}, [1, 1]),
        ({}, {"seed": 1, "shots": 1, "temperature": 1.5}, [1, 1]),
        ({"temperature": 1}, {"seed": 1, "temperature": 1.5}, [1, 1]),
        ({"temperature": 1}, {"seed": 1, "temperature": 1.0}, [2]),
    ],
)
def test_only_true_repeats_are_joined_as_seeds(trained, tmp_path, first, second, seeds):
    options = {"model": trained("direct"), "count": 2, "max_new_tokens": 4}
    folders = [
        run("eval", out=tmp_path / str(n), **options, **own)
        for n, own in enumerate((first, second))
    ]
    [methods] = comparisons([Result(folder, "m", Summary.read(folder)) for folder in folders])
    assert [len(method.results) for method in methods] == seeds


@pytest.mark.slow
def test_seeds_of_training_are_joined_only_if_the_recipe_is_the_same(base, data, tmp_path):
    def result(seed, rate, start=base):
        model = tmp_path / f"model-{seed}"
        options = {
            "model_name_or_path": start,
            "save_minutes": 1 + seed,
            "dataset_name": data("direct"),
            **ONE_STEP,
        }
        run("sft", output_dir=model, seed=seed, learning_rate=rate, **options)
        out = run("eval", model=model, count=1, max_new_tokens=2, out=tmp_path / str(seed))
        return Result(out, "m", Summary.read(out))

    first, same, other = result(0, "2e-5"), result(1, "2.0e-5"), result(2, "3e-5")
    assert [len(m.results) for m in comparisons([first, other, same])[0]] == [2, 1]
    # The same last stage, after first stages that differ.
    stages = [result(10 + parent, "2e-5", tmp_path / f"model-{parent}") for parent in (0, 1, 2)]
    assert [len(m.results) for m in comparisons(stages)[0]] == [2, 1]
    trainer = document(tmp_path / "model-0/run.json")["trainer"]
    assert (trainer["learning_rate"], trainer["per_device_train_batch_size"]) == (2e-5, 2)
    options = {"model_name_or_path": base, "dataset_name": data("direct"), **ONE_STEP}
    for spelling in ({}, {"learning_rate": "2.0e-5"}):  # Other settings would be refused.
        run("sft", output_dir=tmp_path / "model-0", **options, **spelling)


@pytest.mark.parametrize(
    ("command", "settings"),
    [
        ("data", {"temperature": 0.5}),
        ("data", {"engine": "vllm"}),
        ("data", {"wrong": "drop"}),
        ("eval", {"samples": 4}),
        ("eval", {"tot": {"breadth": 2}}),
        ("eval", {"block_tokens": 9}),
        ("eval", {"concurrency": 2}),
        ("eval", {"vllm_args": {"seed": 1}, "engine": "transformers"}),
        ("sft", {"curriculum": 0.5}),
        ("sft", {"lora_r": 4}),
        ("sft", {"tiny": {"merges": 1}}),
        ("grpo", {"guidance_place": "reply"}),
    ],
    ids=str,
)
def test_a_setting_without_effect_is_refused(base, data, tmp_path, command, settings):
    training = {
        "model_name_or_path": base,
        "dataset_name": data("cot"),
        "output_dir": tmp_path / "out",
    }
    others = {"task": "gridworld", "count": 1, "out": tmp_path / "out"}
    given = {"data": others, "eval": others | {"model": base}}.get(command, training)
    refused(f"{next(iter(settings))} has no effect", command, **given, **settings)
    assert not (tmp_path / "out").exists()


def schedule(tmp_path, methods, **sections):
    design = {"tasks": {"gridworld": {}}, "sft": {"model_name_or_path": "tiny"}, "methods": methods}
    return schedule_study(Design.of(design | sections), tmp_path)


def test_a_studys_shared_setting_need_not_suit_every_method_but_its_own_must(tmp_path):
    methods = {"a": {}, "vote": {"from": "a", "eval": {"method": "self-consistency"}}}
    schedule(tmp_path, methods, eval={"samples": 4}).links["evals/a"].settings().refuse_unused()
    with pytest.raises(UserError, match=r"eval\.samples has no effect"):
        schedule(tmp_path, {"a": {}}, eval={"samples": 4})
    with pytest.raises(UserError, match="samples has no effect"):
        schedule(tmp_path, {"a": {"eval": {"samples": 4}}}).links[
            "evals/a"
        ].settings().refuse_unused()


def test_methods_whose_names_are_alike_keep_links_of_their_own(tmp_path):
    traces = {"a b": "cot", "a_b": "direct", "A_b": "se-cot"}
    links = schedule(tmp_path, {name: {"data": {"trace": t}} for name, t in traces.items()}).links
    data = {
        link.lower(): step.values["trace"] for link, step in links.items() if step.kind == "data"
    }
    assert sorted(data.values()) == sorted(traces.values())


def test_any_label_and_any_file_name_reach_the_report(trained, data, tmp_path):
    problems = shutil.copy(data("cot") / "train.jsonl", tmp_path / "5x5.jsonl")
    model = run(
        "eval", model=trained("cot"), problems=problems, name="a, step b", out=tmp_path / "a"
    )
    gold = run("score", task="gridworld", answers=problems, name="gold", out=tmp_path / "b")
    assert Summary.read(model).figures["mix"].count == 8
    run("report", model, gold, failures=0, out=tmp_path / "report")
    [section] = document(tmp_path / "report/findings.json")["sections"]
    assert {row[0] for row in section["table"][1:]} == {"a, step b", "gold"}


@pytest.mark.parametrize(
    "line",
    [
        "--dry-run FILE --set.jobs 1",
        "--set.jobs 1 FILE --dry-run",
        "--dry_run true --set.jobs=1 FILE",
    ],
)
def test_flags_stand_anywhere(line):
    settings = parse_arguments(StudySettings, line.split(), "study")
    assert (settings.file, settings.dry_run, settings.changes) == (Path("FILE"), True, {"jobs": 1})


def test_another_commands_flag_leads_to_the_right_one(tmp_path):
    refused("did you mean 'output_dir'", "sft", model_name_or_path="m", dataset_name="d", out="x")
    refused("did you mean 'out'", "eval", model="m", output_dir="x")
    refused("did you mean 'model_name_or_path'", "grpo", model="m", output_dir="x")


def test_help_says_where_the_trainers_flags_are(capsys):
    with pytest.raises(SystemExit):
        run("grpo", "--help")
    assert "pydoc trl.GRPOConfig" in " ".join(capsys.readouterr().out.split())


def test_training_needs_no_progress_bar(base, data, tmp_path, monkeypatch):
    from functools import partialmethod

    from tqdm import tqdm

    # tqdm reads TQDM_DISABLE as it is imported, and makes it this default.
    monkeypatch.setattr(tqdm, "__init__", partialmethod(tqdm.__init__, disable=True))
    run(
        "sft", model_name_or_path=base, dataset_name=data("direct"), output_dir=tmp_path, **ONE_STEP
    )
    assert document(tmp_path / "run.json")["status"] == "complete"


def test_a_finished_run_is_printed_again_from_a_read_only_disk(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a mount namespace")
    options = {"task": "gridworld", "count": 2, "out": tmp_path / "out"}
    run("data", **options)
    script = 'mount --bind -o ro "$0" "$0" && ! touch "$0/x" && "$@"'
    assert (
        "2 rows"
        in execute(
            ["unshare", "-rm", "bash", "-c", script, tmp_path, *program("data", **options)]
        ).stdout
    )


def test_editing_a_module_that_a_task_imports_makes_its_results_stale(tmp_path):
    (tmp_path / "limits.py").write_text("MOST = 9\n")
    source = (ROOT / "examples/jugs.py").read_text()
    (tmp_path / "jugs.py").write_text(source + "\nfrom limits import MOST\n")
    command = program("data", task="jugs:Jugs", count=2, out="out")
    execute(command, cwd=tmp_path)
    (tmp_path / "limits.py").write_text("MOST = 10\n")
    assert "different code of the task" in execute(command, status=2, cwd=tmp_path).stderr


def test_data_resumes_from_its_last_whole_chunk(tmp_path, monkeypatch):
    options = {"task": "gridworld", "task_options": SMALL, "count": 450, "workers": 1}
    unbroken, out = run("data", out=tmp_path / "unbroken", **options), tmp_path / "out"
    monkeypatch.setenv("SECOT_STOP_FILE", str(tmp_path))
    for done in (200, 400, 450):
        with pytest.raises(Interrupted, match=f"saved {done} rows"):
            run("data", out=out, **options)
        with (out / ".train.part").open("a") as file:
            file.write('{"torn')
    run("data", out=out, **options)
    assert {path.name for path in out.iterdir()} == {path.name for path in unbroken.iterdir()}
    for name in ("train.jsonl", "card.json"):
        assert (out / name).read_bytes() == (unbroken / name).read_bytes()


def test_no_worker_outlives_a_killed_build(tmp_path):
    with started(
        program("data", task="gridworld", count=10**6, workers=2, out=tmp_path)
    ) as process:
        wait_for((tmp_path / ".train.journal.part").exists)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert len(workers) >= 2

        def ended(worker):
            return not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE

        wait_for(lambda: all(map(ended, workers)), seconds=30)


def test_rescoring_keeps_the_largest_problems_out_of_the_mix_and_every_attempt(trained, tmp_path):
    options = {
        "sizes": {"test": 2, "5x5": 2},
        "method": "pass@k",
        "samples": 2,
        "max_new_tokens": 9,
    }
    first = run("eval", model=trained("direct"), out=tmp_path / "first", **options)
    keys = ("problem", "completion", "split")
    bare = save(
        tmp_path / "bare.jsonl",
        [{k: row[k] for k in keys} for row in rows(first / "samples.jsonl")],
    )
    for name, file in (("again", first / "samples.jsonl"), ("bare", bare)):
        out = run("score", task="gridworld", task_options=SMALL, answers=file, out=tmp_path / name)
        assert Summary.read(out).figures["mix"].count == 2
    assert Summary.read(tmp_path / "again").pass_at == Summary.read(first).pass_at != {}


def test_a_format_for_no_examples_changes_no_budget(trained, tmp_path):
    options = {"model": trained("cot"), "count": 1, "budget_ratio": 1}
    plain = run("eval", out=tmp_path / "plain", **options)
    other = run("eval", trace="se-cot", out=tmp_path / "other", **options)
    assert Summary.read(other).procedure.budget == Summary.read(plain).procedure.budget


def test_a_setting_of_validation_is_refused_before_training(base, data, tmp_path):
    options = {
        "model_name_or_path": base,
        "dataset_name": data("cot"),
        "output_dir": tmp_path / "out",
    }
    refused(
        "validation: block_tokens has no effect", "sft", validation={"block_tokens": 9}, **options
    )
    assert not (tmp_path / "out").exists()


def test_a_change_to_a_study_reaches_the_entry_that_it_names(tmp_path):
    file = tmp_path / "study.yaml"
    models = {"Qwen2.5-0.5B": {}, "1.5B": {}}
    file.write_text(
        yaml.safe_dump({"tasks": ["gridworld"], "models": models, "methods": {"se-cot": {}}})
    )

    def changed(flags):
        return read_design(
            file, None, parse_arguments(StudySettings, ["f", *flags.split()], "").changes
        )

    design = changed("--set.models.Qwen2.5-0.5B.path ~/m --set.models.1.5B null")
    assert {name: entry.path for name, entry in design.models.items()} == {
        "Qwen2.5-0.5B": str(Path.home() / "m")
    }
    for flags in ("--set.methods.se_cot.sft.max_steps 4", "--set.methods.cot null"):
        with pytest.raises(UserError, match="it has se-cot"):
            changed(flags)
    sizes = parse_arguments(
        DataSettings, "--task game24 --out o --sizes.five-numbers 1".split(), ""
    ).sizes
    assert sizes == {"five-numbers": 1}


def test_a_method_is_evaluated_with_the_prompt_of_its_data(tmp_path):
    methods = {
        "a": {"data": {"task_options": {"prompt": "full"}}},
        "b": {"from": "a", "eval": {"seed": 1}},
    }
    links = schedule(
        tmp_path, methods, tasks={"gridworld": {"task_options": {"prompt": "compact"}}}
    ).links
    assert {links[f"evals/{name}"].values["task_options"]["prompt"] for name in "ab"} == {"full"}


def test_an_overwrite_that_fails_spares_unfinished_work(tmp_path, monkeypatch):
    problems = save(tmp_path / "p.jsonl", [WORLD] * 250)
    options = {"task": "gridworld", "trace": "direct", "out": tmp_path / "out"}
    monkeypatch.setenv("SECOT_STOP_FILE", str(tmp_path))
    for more in ({}, {"seed": 1, "overwrite": True}):  # A first attempt, and one to replace it.
        with pytest.raises(Interrupted, match="200 rows"):
            run("data", problems=problems, **options, **more)
    bad = save(tmp_path / "bad.jsonl", [{}])
    refused("lacks the key", "data", problems=bad, overwrite=True, **options)
    for more in ({}, {"seed": 1, "overwrite": True}):
        with pytest.raises(Interrupted, match="250 rows"):
            run("data", problems=problems, **options, **more)
    run("data", problems=problems, seed=1, overwrite=True, **options)
    assert not list((tmp_path / "out").glob(".[rd]*"))


def test_a_result_that_has_lost_rows_does_not_pass_for_whole(tmp_path):
    options = {"task": "gridworld", "count": 3, "out": tmp_path / "data"}
    file = run("data", **options) / "train.jsonl"
    out = run("score", task="gridworld", answers=file, out=tmp_path / "score")
    save(out / "samples.jsonl", rows(out / "samples.jsonl")[1:])
    refused("has 2 samples", "report", out, out=tmp_path / "report")
    file.unlink()
    refused("train.jsonl is missing", "data", **options)


def test_a_greedy_model_that_no_seed_trained_is_evaluated_once(tmp_path):
    methods = {
        "base": {"from": "base"},
        "vote": {"from": "base", "eval": {"method": "self-consistency"}},
    }
    found = schedule(tmp_path, methods, seeds=[0, 1], models={"m": {"path": "a/b"}})
    assert [label for label, _ in found.results] == ["base", "vote", "vote"]


def test_a_step_that_has_yet_to_claim_its_folder_is_running_and_not_failed(tmp_path):
    from filelock import FileLock

    step = schedule(tmp_path, {"a": {}}).links["models/a"]
    save(step.file("log"), [])
    with FileLock(step.file("started")):
        assert step.state == "running"
    assert step.state == "failed"


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
@pytest.mark.slow
def test_a_long_call_of_an_engine_tells_its_progress(trained, tmp_path, engine):
    options = {"model": trained("cot"), "sizes": {"test": 3}, "draft": False, "max_new_tokens": 9}
    script = (
        "from secot import cli, progress; from secot.engines import watching;"
        "progress.LOG_SECONDS = watching._QUIET_SECONDS = 0;"
        f"cli.run({words('eval', engine=engine, out=tmp_path, **options)})"
    )
    assert re.search("writing [0-3]/3 replies", execute([sys.executable, "-c", script]).stderr)
