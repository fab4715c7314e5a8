import json
import re

import pytest
from support import document, rows, run

from secot import progress as module
from secot.errors import Interrupted
from secot.progress import PROGRESS_FILE, duration, progress, read_progress
from secot.records.folders import exclusive
from secot.records.runs import begin_run
from secot.study.cell import schedule_study
from secot.study.design import read_design
from secot.study.slurm import job_name
from secot.study.watch import Board, print_status


@pytest.fixture
def clock(monkeypatch):
    """The time as `secot.progress` sees it, which the test moves on."""

    class Clock:
        now = 0

        def time(self):
            return self.now

        monotonic = time

    monkeypatch.setattr(module, "time", clock := Clock())
    return clock


def test_progress_reaches_a_log_as_lines_and_a_watcher_as_a_file(
    tmp_path, monkeypatch, capsys, clock
):
    file = tmp_path / "step.progress"
    monkeypatch.setenv(PROGRESS_FILE, str(file))
    with progress("train", 1500, done=300, unit=" steps") as bar:
        assert read_progress(file) == "train 300/1,500 steps"
        bar.show(loss=0.12345)
        for _ in range(120):
            clock.now += 0.5
            bar.update()
        assert read_progress(file) == "train 420/1,500 steps, loss 0.1235, 9 min left"
        with progress("eval", None):
            assert read_progress(file).endswith("9 min left; eval 0 problems")
        clock.now += 3900
        assert read_progress(file).endswith("9 min left (1 h 5 min ago)")
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr().err.split("\n") == [
        "train 360/1,500 steps, loss 0.1235, 10 min left",
        "train 420/1,500 steps, loss 0.1235, 9 min left",
        "",
    ]
    assert [duration(seconds) for seconds in (7.2, 3599)] == ["7 s", "1 h 0 min"]


def test_a_study_shows_the_progress_of_running_steps_only(tmp_path, monkeypatch, capsys):
    design = read_design("configs/studies/demo.yaml", None, {})
    step = schedule_study(design, tmp_path).links["models/cot"]
    monkeypatch.setenv(PROGRESS_FILE, str(step.file("progress")))
    monkeypatch.setattr(module, "LOG_SECONDS", 0)
    step.folder.parent.mkdir()
    with progress("train", 10, unit=" steps") as bar:
        bar.show(reward=0.25)
        with exclusive(step.folder, "sft"):
            begin_run(step.folder, "sft", design, {})
            print_status([step], {})
            with Board(13) as board:
                board.show({step: 0})
        print_status([step], {})
        print_status([step], {job_name(step): ("7", "running")})
        print_status([step], {job_name(step): ("7", "pending")})
    out, err = capsys.readouterr()
    assert [" ".join(line.split()) for line in out.splitlines()] == [
        "running models/cot train 0/10 steps, reward 0.25",
        "unfinished models/cot",
        "running (job 7) models/cot train 0/10 steps, reward 0.25",
        "pending (job 7) models/cot",
    ]
    assert re.fullmatch(r"  models/cot \([\w ]+\): train 0/10 steps, reward 0.25\n", err)


@pytest.mark.slow
def test_the_log_grows_and_a_resume_between_two_rows_changes_nothing(
    base, data, tmp_path, monkeypatch, capsys
):
    options = {"model_name_or_path": base, "dataset_name": data("cot"), "candidates": 2}
    options |= {"max_steps": 7, "logging_steps": 3, "validation": {"max_new_tokens": 2}}
    unbroken = run("sft", output_dir=tmp_path / "unbroken", **options)
    printed = capsys.readouterr().out
    assert re.findall(r"validation at step (\d): 0 of 3 solved, 0.0% \(0.0 to", printed) == [
        "4",
        "7",
    ]
    assert "exported step 7, the best of 2 candidates" in printed
    whole, log = rows(unbroken / "training_log.jsonl"), tmp_path / "broken/training_log.jsonl"

    monkeypatch.setenv("SECOT_STOP_AT_STEP", "4")
    with pytest.raises(Interrupted):
        run("sft", output_dir=log.parent, **options)
    assert rows(log) == [row for row in whole if row["step"] <= 4] != []
    with log.open("a") as file:  # A kill leaves rows that no checkpoint has, and half of one.
        file.write(json.dumps({"step": 6, "loss": 9}) + '\n{"st')
    run("sft", output_dir=log.parent, **options)
    assert rows(log) == whole
    assert document(log.parent / "run.json")["training"]["resumed_from"] == "checkpoint-4"


@pytest.mark.slow
def test_grpos_rewards_are_averaged_across_a_resume(trained, data, tmp_path, monkeypatch):
    options = {"model_name_or_path": trained("cot"), "dataset_name": data("cot"), "max_steps": 3}
    options |= {"num_generations": 4, "per_device_train_batch_size": 8, "logging_steps": 2}
    options |= {"max_completion_length": 70, "temperature": 1.2, "validation_count": 0}
    run("grpo", output_dir=tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SECOT_STOP_AT_STEP", "1")
        run("grpo", output_dir=tmp_path / "broken", **options)
    run("grpo", output_dir=tmp_path / "broken", **options)
    resumed, unbroken = (
        [row | {"step_time": 0} for row in rows(tmp_path / name / "training_log.jsonl")]
        for name in ("broken", "unbroken")
    )
    assert resumed == unbroken
    assert "reward" in resumed[0]
