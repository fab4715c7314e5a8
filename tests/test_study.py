import json
import shlex
import subprocess
from math import inf
from pathlib import Path

import psutil
import pytest
import yaml
from published import stand_ins
from support import ROOT, SMALL, document, gsm8k_source, program, refused, run, started, wait_for

from secot.errors import Interrupted, UserError
from secot.flags import parse_arguments
from secot.settings import read_config
from secot.study.cell import schedule_study
from secot.study.design import Design, Resources, read_design
from secot.study.run import StudySettings
from secot.study.slurm import job_script, sbatch_command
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
        schedule_study(read_design(written(tmp_path), None, c), tmp_path) for c in ({}, changes)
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
    steps = schedule_study(Design.of(STUDY | {"cluster": cluster}), out).links
    [line] = [
        line
        for line in job_script(steps["models/cot"], 300).splitlines()
        if line.startswith("srun")
    ]
    inner = shlex.split(shlex.split(line)[-2])
    assert inner[-1] == str(steps["models/cot"].file("yaml"))
    assert inner[inner.index("--num_processes") + 1] == "16"
    flags = {name: sbatch_command(steps[name], ["7"], 300) for name in ("data/cot", "evals/cot")}
    assert {"--account=x; reboot", "--dependency=afterok:7", "--gpus-per-node=1"} <= set(
        flags["evals/cot"]
    )
    assert not any("gpus" in flag for flag in flags["data/cot"][:-1] if "--output" not in flag)


STUDIES = [
    (path.name, scale)
    for path in sorted(ROOT.glob("configs/studies/*.yaml"))
    for scale in (None, *read_config(path).get("scales", {}))
]


def priced(name, scale, folder, capsys, **changes):
    """The dry run of a shipped study, with a local copy of GSM8K."""
    if "gsm8k" in read_config(f"configs/studies/{name}")["tasks"]:
        changes["tasks"] = {"gsm8k": {"task_options": gsm8k_source(folder / "sums", 1500)}}
    options = {"scale": scale} if scale else {}
    capsys.readouterr()
    file, out = f"configs/studies/{name}", folder / "out"
    run("study", file, "--dry-run", "--json", "--slurm", set=changes, out=out, **options)
    return json.loads(capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scale"), STUDIES)
def test_every_shipped_study_is_sound_and_cuts_no_trace_that_a_context_could_hold(
    once, tmp_path, monkeypatch, capsys, name, scale
):
    # SmolLM2's tokenizer splits digits, as Qwen's does, so its traces are among the longest.
    roomy = once("hub-roomy", lambda out: stand_ins(out, "HuggingFaceTB/SmolLM2-135M", 131072))
    monkeypatch.chdir(roomy)
    found = priced(name, scale, tmp_path, capsys)
    assert found["steps"][-1]["name"] == "report"
    assert [note for note in found["notes"] if "GiB free" not in note] == []


def test_a_dry_run_prices_rollouts_validation_and_evaluation(hub, tmp_path, capsys):
    found = priced("main.yaml", None, tmp_path, capsys)
    steps = {step["name"]: step for step in found["steps"]}
    assert found["gpu_hours"] == pytest.approx(sum(s["gpu_hours"] for s in steps.values()), 0.01)
    assert steps["data/cot"]["gpu_hours"] == 0 < steps["evals/cot"]["gpu_hours"]
    assert steps["evals/cot"]["gpu_hours"] < steps["evals/tot"]["gpu_hours"]
    assert steps["models/se-cot"]["hours_by_phase"]["validation"] > 0
    assert found["kept_disk_gib"] == pytest.approx(4 * 15, abs=2)
    short = priced("main.yaml", None, tmp_path, capsys, grpo={"max_completion_length": 512})
    assert short["gpu_hours"] < found["gpu_hours"] / 2
    # At half a GiB a second, its checkpoint alone takes three minutes.
    [signal] = [word for word in steps["models/grpo"]["command"] if "USR1" in word]
    assert int(signal.partition("@")[2]) > 2 * 180 + 60
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["main.yaml", "convergence.yaml", "open-domain.yaml"])
def test_the_smoke_scale_keeps_models_and_resources_and_is_short(hub, tmp_path, capsys, name):
    found = priced(name, "smoke", tmp_path, capsys)
    trains = [step for step in found["steps"] if step["kind"] in ("sft", "grpo")]
    assert all("--gpus-per-node=8" in step["command"] for step in trains)
    assert min(step["kept_disk_gib"] for step in trains) > 14
    assert found["hours_without_queue"] < 0.5


def test_a_dry_run_names_a_step_that_no_gpu_of_the_cluster_could_hold(hub, tmp_path, capsys):
    notes = priced("main.yaml", None, tmp_path, capsys, cluster={"gpu_gib": 40})["notes"]
    assert [note.split(":")[0] for note in notes if "will not fit" in note] == ["models/grpo"]


def test_a_dry_run_refuses_a_model_that_does_not_exist(tmp_path):
    changes = {"sft": {"model_name_or_path": "./no/such/model"}}
    refused("no model folder", "study", written(tmp_path), "--dry-run", set=changes)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("5", 300), ("5:30", 330), ("2:00:01", 7201), ("1-2", 93600), ("1-0:1", 86460), ("0", inf)],
)
def test_a_time_limit_is_read_as_slurm_reads_it(time, seconds):
    assert Resources(time=time).seconds == seconds


def test_a_time_limit_too_short_for_a_save_is_refused(hub, tmp_path, capsys):
    with pytest.raises(UserError, match=r"raise cluster\.time"):
        priced("main.yaml", None, tmp_path, capsys, cluster={"time": "5:00"})


@pytest.mark.slow
def test_a_smoke_test_on_this_machine_saves_and_resumes(tmp_path, monkeypatch):
    changes = {"methods": dict.fromkeys(["direct", "tot", "grpo"]), "seeds": [0, 1]}
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="during models/cot"):
        # The request comes when training has claimed its folder.
        patch.setenv("SECOT_STOP_FILE", str(tmp_path / "stopped/models/cot/run.json"))
        run("study", written(tmp_path), scale="smoke", set=changes, out=tmp_path / "stopped")
    out = run("study", written(tmp_path), scale="smoke", set=changes, out=tmp_path / "out")
    training = document(out / "models/cot/run.json")["training"]
    assert (training["steps"], training["resumed_from"]) == (3, "checkpoint-1")
    assert "Smoke test" in (out / "report/report.html").read_text()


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
    settings.check_trainer_options(8)
    assert settings.trainer_value("learning_rate") == float(read_config(path)["learning_rate"])


def test_a_study_file_is_read_as_its_author_meant_it(tmp_path):
    (tmp_path / "study.yaml").write_text(
        "tasks:\n  gridworld:\n    tests:\n      mix:\n"
        "methods:\n  se-cot:\n  cot:\n    probe:\n"
        "seeds: [010]\ncluster:\n  time: 12:00:00\n"
    )
    flags = ["study.yaml", "--set.methods.se-cot.sft.max-steps", "7"]
    design = read_design(
        tmp_path / "study.yaml", None, parse_arguments(StudySettings, flags, "").changes
    )
    assert list(design.methods) == ["se-cot", "cot"]
    assert (design.methods["se-cot"].sft, design.methods["cot"].probe) == ({"max_steps": 7}, {})
    assert (design.tasks["gridworld"].tests, design.seeds) == ({"mix": {}}, [10])
    assert design.resources("sft", True).time == "12:00:00"
    assert StudySettings.of({"file": "f", "out": "~/runs"}).out == Path.home() / "runs"


def test_the_first_of_several_tests_keeps_the_methods_own_link(tmp_path):
    tests = {"corners": {}, "loops": {"task_options": {"family": "loops"}}}
    changes = {"tasks": {"gridworld": {"tests": tests}}}
    links = schedule_study(read_design(written(tmp_path), None, changes), tmp_path).links
    assert links["evals/cot"] is links["evals/cot_corners"] is not links["evals/cot_loops"]


def test_a_method_keeps_the_prompt_of_the_one_that_it_starts_from(tmp_path):
    changes = {"methods": {"cot": {"task_options": {"prompt": "full"}}}}
    steps = schedule_study(read_design(written(tmp_path), None, changes), tmp_path).links
    prompts = {
        name: steps[f"evals/{name}"].values["task_options"]["prompt"] for name in STUDY["methods"]
    }
    assert prompts == {"direct": "compact", "cot": "full", "tot": "full", "grpo": "full"}


def test_a_dry_run_prices_a_checkpoint_on_another_task(trained, tmp_path, capsys):
    study = {"tasks": ["game24"], "models": {"m": {"path": str(trained("cot"))}}}
    study["methods"] = {"as it is": {"from": "base", "eval": {"count": 2}}}
    run("study", written(tmp_path, study), "--dry-run", out=tmp_path / "out")
    assert "2 of 2 steps would run" in capsys.readouterr().out
