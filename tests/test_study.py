import shlex
import subprocess

import psutil
import pytest
import yaml
from support import ROOT, SMALL, document, program, refused, run, started, wait_for

from secot.settings import read_config
from secot.study.design import Design, read_design
from secot.study.slurm import job_script, sbatch_command
from secot.study.steps import plan_study
from secot.training.grpo import GrpoSettings
from secot.training.sft import SftSettings

STUDY = {
    "tasks": {"gridworld": {"task_options": SMALL}},
    "data": {"count": 8},
    "sft": {"config": "configs/sft/tiny.yaml", "max_steps": 2, "candidates": 1},
    "eval": {"sizes": {"test": 3}, "max_new_tokens": 10},
    "methods": {
        "direct": {"data": {"trace": "direct"}},
        "cot": {"data": {"trace": "cot"}},
        "tot": {"from": "cot", "eval": {"method": "tot", "tot": {"max_depth": 2}}},
        "grpo": {"from": "cot", "grpo": {"max_steps": 1}},
    },
    "jobs": 2,
}


def written(tmp_path, study=STUDY):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return tmp_path / "study.yaml"


@pytest.mark.parametrize(
    ("changes", "redone"),
    [
        ({"jobs": 1, "eval": {"chunk": 2, "method": "single"}, "cluster": {"time": "1:00"}}, ""),
        ({"eval": {"max_new_tokens": 11}}, "evals/direct evals/cot evals/tot evals/grpo report"),
        ({"methods": {"grpo": {"grpo": {"beta": 0}}}}, "models/grpo evals/grpo report"),
        (
            {"methods": {"direct": {"data": {"count": 9}}}},
            "data/direct models/direct evals/direct report",
        ),
        (
            {"methods": {"cot": {"sft": {"max_steps": 3}}}},
            "models/cot evals/cot evals/tot models/grpo evals/grpo report",
        ),
        ({"methods": {"again": {"data": {"trace": "cot"}}, "tot": None}}, "report"),
        (
            {"seeds": [0, 1], "methods": {"cot": None, "tot": None, "grpo": None}},
            "data/direct_seed1 models/direct_seed1 evals/direct_seed1 report",
        ),
    ],
)
def test_a_change_redoes_exactly_the_steps_that_it_affects(tmp_path, changes, redone):
    before, after = (
        plan_study(read_design(written(tmp_path), None, c), tmp_path) for c in ({}, changes)
    )
    assert [
        step.link for folder, step in after.steps.items() if folder not in before.steps
    ] == redone.split()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sft": {"max_step": 3}}, "models/direct: .*did you mean 'max_steps'"),
        ({"methods": {"tot": {"from": "cto"}}}, "'cto' is not a method"),
        ({"methods": {"cot": {"from": "tot"}}}, "leads in a circle"),
        ({"eval": {"problems": "absent.jsonl"}}, "cannot read absent.jsonl"),
        ({"sft": {"model_name_or_path": "./absent"}}, "no model folder"),
        ({"methods": {"../up": {}}}, "should match pattern"),
        ({"cluster": {"acount": "x"}}, "did you mean 'account'"),
    ],
)
def test_a_mistake_shows_before_anything_runs(tmp_path, changes, cause):
    refused(cause, "study", written(tmp_path), set=changes, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_study_runs_keeps_going_past_a_failure_and_reuses_its_steps(tmp_path, capsys):
    file, out = written(tmp_path), tmp_path / "out"
    changes = {
        "methods": {"direct": None, "tot": None},
        "grpo": {"count": 2, "max_completion_length": 5},
    }
    run("study", file, "--dry-run", set=changes, out=out)
    assert "6 of 6 steps would run" in capsys.readouterr().out
    assert not out.exists()
    refused("models/grpo failed: GRPO had no learning signal", "study", file, set=changes, out=out)
    run("study", file, "--status", set=changes, out=out)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "complete"
    ] * 3 + ["failed", "to", "to"]
    trained = (out / "models/cot/model.safetensors").stat().st_mtime_ns
    changes["methods"]["grpo"] = None
    run("study", file, set=changes, out=out)
    assert (out / "models/cot/model.safetensors").stat().st_mtime_ns == trained
    assert document(out / "run.json")["status"] == "complete"
    assert "<td>cot</td>" in (out / "report/report.html").read_text()
    assert (
        "<td>cot</td>" in (run("report", out, out=tmp_path / "again") / "report.html").read_text()
    )


@pytest.mark.slow
def test_a_step_that_is_killed_is_reported_as_killed(tmp_path):
    changes = {"methods": dict.fromkeys(["direct", "tot", "grpo"]), "sft": {"max_steps": 10**6}}
    command = program("study", written(tmp_path), set=changes, out=tmp_path / "out")
    with started(command, stderr=subprocess.PIPE, text=True) as study:
        wait_for((tmp_path / "out/models/cot/work/record.json").exists)
        [step] = psutil.Process(study.pid).children()
        step.kill()
        assert "models/cot failed: it was killed by signal 9" in study.communicate()[1]


def test_a_users_text_stays_text_in_job_scripts(tmp_path):
    out = tmp_path / "a b'$(touch x)%j"
    cluster = {"account": "x; reboot", "gpus": 8, "sft": {"nodes": 2}}
    steps = plan_study(Design.of(STUDY | {"cluster": cluster}), out).links
    [line] = [
        line for line in job_script(steps["models/cot"]).splitlines() if line.startswith("srun")
    ]
    inner = shlex.split(shlex.split(line)[-2])
    assert inner[-1] == str(steps["models/cot"].file("yaml"))
    assert inner[inner.index("--num_processes") + 1] == "16"
    flags = {name: sbatch_command(steps[name], ["7"]) for name in ("data/cot", "evals/cot")}
    assert {"--account=x; reboot", "--dependency=afterok:7", "--gpus-per-node=1"} <= set(
        flags["evals/cot"]
    )
    assert not any("gpus" in flag for flag in flags["data/cot"][:-1] if "--output" not in flag)


STUDIES = [
    (path.name, scale)
    for path in sorted(ROOT.glob("configs/studies/*.yaml"))
    for scale in (None, *read_config(path).get("scales", {}))
]


@pytest.mark.parametrize(("name", "scale"), STUDIES)
def test_every_shipped_study_is_sound(tmp_path, capsys, name, scale):
    run(
        "study",
        f"configs/studies/{name}",
        "--dry-run",
        out=tmp_path,
        **({"scale": scale} if scale else {}),
    )
    assert "\nreport, after" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("configs/sft/*"), *ROOT.glob("configs/grpo/*")]),
    ids=lambda p: f"{p.parent.name}/{p.name}",
)
def test_every_shipped_recipe_is_sound(path):
    cls = SftSettings if path.parent.name == "sft" else GrpoSettings
    settings = cls.of(
        {"model_name_or_path": "m", "output_dir": "o", "dataset_name": "d"} | read_config(path)
    )
    settings.check_trainer_options()
    assert settings.trainer_value("learning_rate") == float(read_config(path)["learning_rate"])
