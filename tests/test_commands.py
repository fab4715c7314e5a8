"""Settings, errors and output folders, which all commands share."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from support import ROOT, WORLD, document, execute, program, refused, rows, run, save

from secot import cli
from secot.flags import parse_arguments
from secot.records.folders import exclusive
from secot.training.sft import SftSettings


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit):
        run(command, "--help")
    assert f"usage: secot {command}" in capsys.readouterr().out


def test_a_flag_wins_wherever_it_stands(tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(
        "\ufeffmodel_name_or_path: m\r\noutput_dir: o\r\ndataset_name: d\r\nlearning_rate: 2e-5\r\n"
        "seed: 1\r\ntiny: {merges: 3, head_dim: 32}\r\n"
    )
    flags = ["--seed", "2", "--bf16", "--tiny.merges", "4"]
    for arguments in ([*flags, "--config", str(config)], ["--config", str(config), *flags]):
        settings = parse_arguments(SftSettings, arguments, "sft")
        assert (settings.seed, settings.tiny.merges, settings.tiny.head_dim) == (2, 4, 32)
        assert settings.trainer_options() == {"learning_rate": 2e-5, "bf16": True}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cuont: 3", "unknown setting 'cuont'; did you mean 'count'"),
        ("count: many", "count: .*integer"),
        ("count: 1\ncount: 2", "stands twice"),
        ("count: [", "not valid YAML"),
        ("a: &a [*a]", "at most 100,000 values"),
        ("task_options: {familly: tree}", "did you mean 'family'"),
    ],
)
def test_bad_settings_are_named(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    refused(cause, "data", config=tmp_path / "c.yaml", task="gridworld", out=tmp_path / "out")


@pytest.mark.parametrize(
    "arguments",
    [
        ["data", "--task", "chess", "--out", "out"],
        ["data", "--task", "gridworld", "--cou", "3", "--out", "out"],
        ["eval", "--model", "./absent", "--task", "gridworld", "--out", "out"],
        ["report", "absent", "--out", "out"],
    ],
)
def test_a_mistake_is_one_line_and_status_2(tmp_path, arguments):
    result = execute(program(*arguments), status=2, cwd=tmp_path)
    assert result.stderr.startswith("secot: ")
    assert result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_finished_run_is_left_alone_unless_the_user_asks(tmp_path):
    options = {"task": "gridworld", "out": tmp_path / "out"}
    file = run("data", count=3, **options) / "train.jsonl"
    written = file.stat().st_mtime_ns
    run("data", count=3, workers=1, **options)
    refused(r"count=3 \(now 4\)", "data", count=4, **options)
    refused("is from `secot data`", "score", answers=file, **options)
    refused("would delete the input", "data", problems=file, overwrite=True, **options)
    assert file.stat().st_mtime_ns == written
    run("data", count=4, overwrite=True, **options)
    assert len(rows(file)) == 4
    assert document(file.with_name("run.json"))["status"] == "complete"


def test_a_changed_input_does_not_pass_for_the_old_one(tmp_path):
    options = {"task": "gridworld", "problems": tmp_path / "p.jsonl", "out": tmp_path / "out"}
    save(tmp_path / "p.jsonl", [WORLD])
    run("data", **options)
    save(tmp_path / "p.jsonl", [WORLD, WORLD])
    refused("different problems", "data", **options)


def test_a_users_folder_is_never_overwritten(tmp_path):
    (tmp_path / "thesis.tex").touch()
    refused("did not write", "data", task="gridworld", count=1, overwrite=True, out=tmp_path)


def test_a_second_job_on_a_folder_is_refused(tmp_path):
    with exclusive(tmp_path, "data"):
        result = execute(program("data", task="gridworld", count=1, out=tmp_path), status=2)
    assert "another job is writing" in result.stderr


def test_output_of_format_1_opens_and_a_later_format_is_refused(tmp_path):
    stored = ROOT / "tests/format-1"
    out = run(
        "score", task="gridworld", answers=stored / "data/train.jsonl", out=tmp_path / "score"
    )
    assert document(out / "summary.json")["correct"] == 2
    page = run("report", stored / "eval", stored / "probe", out=tmp_path / "report") / "report.html"
    assert "Surprisal of the guidance" in page.read_text()
    (out / "run.json").write_text('{"format_version": 99}')
    refused("upgrade secot", "report", out, out=tmp_path / "later")


def test_a_failed_overwrite_leaves_the_old_result(tmp_path):
    answers = run("data", task="gridworld", count=2, out=tmp_path / "data") / "train.jsonl"
    out = run("score", task="gridworld", answers=answers, out=tmp_path / "out")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    refused("lacks the key", "score", task="game24", answers=answers, overwrite=True, out=out)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_overwrite_deletes_only_what_secot_wrote(tmp_path):
    options = {"task": "gridworld", "out": tmp_path / "out"}
    out = run("data", count=2, split="test", **options)
    mine = save(out / "mine.jsonl", [WORLD])
    nested = run("score", task="gridworld", answers=out / "test.jsonl", out=out / "score")
    run("data", problems=mine, overwrite=True, **options)
    names = {path.name for path in out.iterdir()} - {".lock"}
    assert names == {"mine.jsonl", "score", "train.jsonl", "card.json", "README.md", "run.json"}
    assert document(nested / "summary.json")["correct"] == 2
    assert document(out / "run.json")["settings"]["out"] == str(out)


@pytest.mark.parametrize("renames", range(1, 8))
def test_a_kill_while_a_result_is_replaced_loses_nothing(tmp_path, monkeypatch, renames):
    options = {"task": "gridworld", "out": tmp_path / "out"}
    out, real, done = run("data", count=2, **options), Path.replace, []

    def replace_until_killed(path, target):
        if ".replacement" not in str(target):
            done.append(target)
            if len(done) == renames:
                raise KeyboardInterrupt
        return real(path, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_killed)
        run("data", count=3, overwrite=True, **options)
    run("data", count=3, overwrite=True, **options)
    assert len(rows(out / "train.jsonl")) == 3
    assert document(out / "run.json")["status"] == "complete"
    assert not (out / ".replacement").exists()


def test_editing_a_task_of_ones_own_makes_its_results_stale(tmp_path):
    shutil.copy(ROOT / "examples/jugs.py", tmp_path)
    command = program("data", task="jugs:Jugs", count=2, out="out")
    execute(command, cwd=tmp_path)
    with (tmp_path / "jugs.py").open("a") as file:
        file.write("CHANGED = True\n")
    assert "different code of the task" in execute(command, status=2, cwd=tmp_path).stderr


def test_overwrite_keeps_files_that_only_look_like_ours(tmp_path):
    stored, out = ROOT / "tests/format-1/eval", tmp_path / "report"
    run("report", stored, out=out)
    ours = set(out.rglob("*.*"))
    mine = {save(out / "tables/mine.csv", []), save(out / "figures/mine.png", [])}
    run("report", stored, title="Again", overwrite=True, out=out)
    assert set(out.rglob("*.*")) == ours | mine
    data = run("data", task="gridworld", count=1, split="test", out=tmp_path / "data")
    save(data / "train.jsonl", [WORLD])
    run("data", task="gridworld", count=2, overwrite=True, out=data)
    assert [rows(path) for path in data.glob("train.jsonl.kept-*")] == [[WORLD]]
