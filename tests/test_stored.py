"""Folders that release 0.1.0 wrote: each kind opens, resumes and reports."""

import json
import tarfile
from pathlib import Path

import pytest
from support import ROOT, document, losses, refused, rows, run, save

from secot import cli
from secot.records.checkpoint import Checkpoint
from secot.records.data_card import DataCard
from secot.records.evaluation import Summary
from secot.records.probe import ProbeSummary
from secot.records.run_record import RunRecord


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Run the command that made a stored folder."""
    with tarfile.open(ROOT / "tests/format-1/folders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    commands = document(Path("commands.json"))

    def run_again(name):
        cli.run([*commands[name.removesuffix("-unfinished")].split(), name])
        return Path(name)

    return run_again


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["data", "sft", "grpo", "eval", "probe", "score"])
def test_a_finished_folder_is_recognised_and_left_alone(again, name, capsys):
    before = contents(name)
    again(name)
    assert contents(name) == before
    assert "already complete" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (DataCard, "data"),
        (Checkpoint, "sft"),
        (Checkpoint, "grpo"),
        (RunRecord, "sft"),
        (Summary, "eval"),
        (ProbeSummary, "probe"),
    ],
)
def test_a_record_opens_whole(again, kind, name):
    def holds(new, old):
        if isinstance(old, dict):
            return all(
                holds(new.get(key), value) for key, value in old.items() if value is not None
            )
        if isinstance(old, list):
            return len(new) == len(old) and all(map(holds, new, old))
        return new == old

    stored, read = (
        document(Path(name, kind.file_name)),
        json.loads(json.dumps(kind.read(Path(name)).dump())),
    )
    read["format_version"] = 1
    if kind is Summary:
        read |= read["checkpoint"] | read | {"seeds": [read["checkpoint"]["seed"], read["seed"]]}
    if kind is ProbeSummary:
        read["format"] = read["guidance_format"]
    assert [key for key, value in stored.items() if not holds(read, {key: value})] == []


def test_unfinished_sft_goes_on_as_the_unbroken_run_did(again):
    out = again("sft-unfinished")
    assert RunRecord.read(out).training.resumed_from == "checkpoint-1"
    assert losses(out) == pytest.approx(losses(Path("sft")), abs=1e-3)
    assert Checkpoint.read(out).origin == Checkpoint.read(Path("sft")).origin
    assert not Checkpoint.read(out).snapshot


def test_unfinished_grpo_goes_on(again):
    out = again("grpo-unfinished")
    assert RunRecord.read(out).training.resumed_from == "checkpoint-1"
    assert Checkpoint.read(out).origin == Checkpoint.read(Path("grpo")).origin


@pytest.mark.parametrize(("name", "file"), [("eval", "samples.jsonl"), ("probe", "probe.jsonl")])
def test_unfinished_answers_are_kept_and_the_rest_are_added(again, name, file):
    saved, key = (
        rows(Path(f"{name}-unfinished/.journal.jsonl")),
        {"eval": "seconds", "probe": "i_eff"}[name],
    )
    found = rows(again(f"{name}-unfinished") / file)
    assert [row[key] for row in found[:2]] == [row[key] for row in saved]
    assert [row["problem"] for row in found] == [row["problem"] for row in rows(Path(name, file))]


def test_answers_to_prompts_that_have_changed_are_asked_again(again, capsys):
    journal = Path("eval-unfinished/.journal.jsonl")
    save(journal, [row | {"prompt_tokens": 2, "completion": "old"} for row in rows(journal)])
    assert all(row["prompt_tokens"] > 2 for row in rows(again("eval-unfinished") / "samples.jsonl"))
    assert "other prompts" in capsys.readouterr().err


@pytest.mark.slow
def test_old_data_and_an_old_checkpoint_are_trained_further_and_reported(again):
    options = {
        "model_name_or_path": "sft",
        "dataset_name": "data",
        "max_steps": 1,
        "validation_count": 0,
    }
    further = run("sft", output_dir=Path("further"), **options)
    before, after = (Checkpoint.read(folder).origin for folder in (Path("sft"), further))
    assert after == before.with_options(after.task_options | before.task_options)
    new = run("eval", model="grpo", count=3, max_new_tokens=8, out=Path("new"))
    assert Summary.read(new).procedure.training.course.steps == 2
    run("report", "eval", "score", "probe", "study", new, failures=0, out=Path("report"))
    assert len(document(Path("report/findings.json"))["sections"]) == 3

    edited = rows(Path("data/train.jsonl"))
    edited[0]["completion"][0]["content"] += " or so"
    save(Path("data/train.jsonl"), edited)
    refused("--traces", "sft", output_dir="edited", **options)


def test_an_old_study_redoes_no_training_and_no_evaluation(again, capsys):
    run("study", "study.yaml", out="study", dry_run=True, json=True)
    assert [step["kind"] for step in json.loads(capsys.readouterr().out)["steps"]] == ["report"]
    labels = [label for label, _ in RunRecord.read(Path("study")).results]
    snapshots = [
        Summary.read(Path("study/evals", n)).procedure.checkpoint.snapshot
        for n in ("cot", "cot_step1")
    ]
    assert (labels, snapshots) == (["cot", "cot"], [False, True])
