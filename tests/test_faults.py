"""Kills and full disks. The same command must then give the result of an unbroken run."""

import multiprocessing
import resource
import shutil
import sys
import time
from random import Random

import pytest
from support import SMALL, assert_same_weights, document, rows, wait_for, words

from secot import cli

COMMANDS = ["data", "bootstrap", "sft", "grpo", "eval", "probe", "round"]


@pytest.fixture(scope="module")
def processes():
    """Real processes that start at once, since they fork from one that has the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["secot.training.sft_trainer", "secot.training.grpo_trainer", "secot.training.job"]
    )
    return context


def main(arguments, largest_file=None):
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    sys.argv[1:] = arguments
    cli.main()


@pytest.fixture
def command(trained, data, known_worlds):
    def make(name, out):
        model, training = (
            trained("cot"),
            {"save_steps": 1, "output_dir": out, "dataset_name": data("cot")},
        )
        training |= {
            "model_name_or_path": model,
            "candidates": 2,
            "validation": {"max_new_tokens": 20},
            "learning_rate": 1e-3,
        }
        answering = {"model": model, "chunk": 3, "max_new_tokens": 90, "out": out}
        drawing = {"task": "gridworld", "task_options": SMALL, "workers": 1, "out": out}
        return {
            "data": words("data", count=1500, **drawing),
            "bootstrap": words(
                "data", count=30, proposer=model, direction="forward", step_tokens=12, **drawing
            ),
            "sft": words("sft", max_steps=25, **training),
            "grpo": words(
                "grpo", max_steps=8, temperature=1.3, max_completion_length=60, **training
            ),
            "eval": words("eval", sizes={"test": 40}, method="pass@k", **answering),
            "probe": words("probe", count=9, rollouts=4, rare_effort=2, **answering),
            "round": words("round", problems=known_worlds, validation_count=3, **answering),
        }[name]

    return make


def assert_same_result(one, other):
    assert document(one / "run.json")["status"] == "complete"
    if (other / "model.safetensors").exists():
        assert_same_weights(one, other)
        return
    for file in other.glob("*.jsonl"):
        timeless = [[row | {"seconds": 0} for row in rows(f / file.name)] for f in (one, other)]
        assert timeless[0] == timeless[1] != []


@pytest.mark.parametrize(
    "kills", [pytest.param(2, marks=pytest.mark.slow), pytest.param(20, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", COMMANDS)
def test_a_kill_at_a_random_moment_costs_nothing(processes, command, tmp_path, name, kills):
    def start(out):
        process = processes.Process(target=main, args=(command(name, out),))
        process.start()
        wait_for(out.exists, pause=0.001)
        return process

    process, began = start(tmp_path / "unbroken"), time.monotonic()
    process.join()
    duration, random, out = time.monotonic() - began, Random(name), tmp_path / "broken"
    for _ in range(kills):
        shutil.rmtree(out, ignore_errors=True)
        process = start(out)
        process.join(random.uniform(0, duration))
        process.kill()
        process.join()
        cli.run(command(name, out))
        assert_same_result(out, tmp_path / "unbroken")


@pytest.mark.parametrize(
    "kills", [pytest.param(1, marks=pytest.mark.slow), pytest.param(20, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", ["data", "sft", "grpo", "eval", "probe", "round"])
def test_a_kill_during_an_overwrite_leaves_a_whole_result(
    processes, command, tmp_path, name, kills
):
    def replacing(out):
        return [*command(name, out), "--seed", "1", "--overwrite"]

    def start(out):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        (out / "NOTES.txt").write_text("mine")
        process = processes.Process(target=main, args=(replacing(out),))
        process.start()
        wait_for((out / ".replacement").exists, pause=0.001)
        return process

    cli.run(command(name, tmp_path / "old"))
    process, began = start(tmp_path / "unbroken"), time.monotonic()
    process.join()
    duration, random, out = time.monotonic() - began, Random(name), tmp_path / "broken"
    for _ in range(kills):
        process = start(out)
        process.join(random.uniform(0, duration))
        process.kill()
        process.join()
        record = document(out / "run.json")
        if record["status"] == "complete":
            assert_same_result(
                out, tmp_path / ("unbroken" if record["settings"]["seed"] else "old")
            )
        cli.run(replacing(out))
        assert_same_result(out, tmp_path / "unbroken")
        assert (out / "NOTES.txt").read_text() == "mine"


@pytest.mark.slow
def test_a_kill_during_a_save_resumes_from_the_last_whole_checkpoint(processes, command, tmp_path):
    cli.run(command("sft", tmp_path / "unbroken"))
    out = tmp_path / "broken"
    process = processes.Process(target=main, args=(command("sft", out),))
    process.start()
    wait_for((out / "work/checkpoints/checkpoint-9").exists, pause=0)
    process.kill()
    process.join()
    whole = max(
        int(path.parent.name.split("-")[1]) for path in out.glob("work/checkpoints/*/whole")
    )
    cli.run(command("sft", out))
    assert document(out / "run.json")["training"]["resumed_from"] == f"checkpoint-{whole}"
    assert_same_result(out, tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "largest_file"), [("data", 10**5), ("eval", 10**4), ("sft", 10**5), ("sft", 10**6)]
)
def test_a_full_disk_is_a_clear_error_and_spoils_nothing(
    processes, command, tmp_path, name, largest_file
):
    cli.run(command(name, tmp_path / "unbroken"))
    process = processes.Process(target=main, args=(command(name, tmp_path / "full"), largest_file))
    process.start()
    process.join()
    assert process.exitcode == 2
    written = {path.name for path in (tmp_path / "full").glob("[a-z]*.jsonl")}
    assert written <= {"training_log.jsonl"}  # It is there to be read while it grows.
    cli.run(command(name, tmp_path / "full"))
    assert_same_result(tmp_path / "full", tmp_path / "unbroken")
