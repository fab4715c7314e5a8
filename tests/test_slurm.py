import os
import re
import shlex
import sys

import pytest
import torch
import yaml
from huggingface_hub import hf_hub_download
from slurm import cluster
from support import (
    ROOT,
    SMALL,
    document,
    execute,
    program,
    rows,
    run,
    self_training_study,
    wait_for,
    words,
)

from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint
from secot.progress import read_progress

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def login():
    with cluster() as inside:
        yield lambda *command, **options: execute([*inside, *command], **options).stdout


def test_the_main_study_survives_a_cancelled_job_and_the_warning_signal(login, tmp_path):
    out = tmp_path / "my study"
    (tmp_path / "cluster.yaml").write_text("partition: work\naccount: lab\ntime: '20:00'\n")
    changes = {
        "tasks": {"gridworld": {"task_options": SMALL, "tests": None}},
        "methods": dict.fromkeys(("direct", "cot", "grpo", "tot")),
        "data": {"sizes": None, "count": 20},
        "sft": {
            "max_steps": 250,
            "save_steps": 20,
            "candidates": 1,
            "per_device_train_batch_size": 2,
        },
        "eval": {"sizes": {"test": 4, "8x8": None}, "max_new_tokens": 20},
    }
    options = {"scale": "small", "set": changes, "cluster": tmp_path / "cluster.yaml", "out": out}
    study = program("study", "configs/studies/main.yaml", **options)

    def jobs(state):
        return login("squeue", "-h", "-t", state, "-o", "%i").split()

    def saved():
        return set(out.glob("models/se-cot/work/checkpoints/*/whole"))

    assert login(*study, "--slurm").count("job ") == 4
    wait_for(saved)
    [file] = out.glob("steps/*.progress")
    assert re.match(r"train \d+/250 steps", read_progress(file))
    login("scancel", *jobs("running"))
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)
    status = login(*study, "--status")
    assert "unfinished           models/se-cot" in status
    assert "/250 steps" not in status
    before = saved()
    assert login(*study, "--slurm").count("job ") == 3
    wait_for(lambda: saved() - before)
    [job] = jobs("running")
    login("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: job in jobs("pending"), pause=0.3)
    assert "job " not in login(*study, "--slurm")
    login("scontrol", "update", f"job={job}", "starttime=now")  # Slurm holds a requeued job back.
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)
    assert "saved at step" in (out / "models/se-cot").resolve().with_suffix(".log").read_text()
    assert document(out / "models/se-cot/run.json")["training"]["steps"] == 250
    assert document(out / "report/run.json")["status"] == "complete"
    assert not list(out.rglob("*.progress*"))


def test_rounds_of_self_training_run_as_jobs_and_stop(login, trained, known_worlds, tmp_path):
    study, out = self_training_study(trained("cot"), known_worlds, tmp_path), tmp_path / "out"
    changes = {"cluster": {"partition": "work"}, "methods": {"own": {"evaluate": False}}}
    command = program("study", study, set=changes, out=out)
    assert login(*command, "--slurm").count("job ") == 8
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)
    assert len(list(out.glob("steps/*.skipped"))) == 3
    assert len(document(out / "rounds/own/rounds.json")["history"]) == 2
    assert document(out / "report/run.json")["status"] == "complete"


def test_an_evaluation_shards_over_nodes(login, trained, data, tmp_path):
    options = {
        "model": trained("cot"),
        "sizes": {"test": 6},
        "temperature": 1,
        "max_new_tokens": 80,
    }
    launcher = "srun -N1 -n1 --exact"
    spread = program("eval", shards=4, shard_launcher=launcher, out=tmp_path / "two", **options)
    login("salloc", "--nodes=2", "--exclusive", "--mem=4000", *spread)
    run("eval", out=tmp_path / "one", **options)
    one, two = (
        [row["completion"] for row in rows(tmp_path / n / "samples.jsonl")] for n in ("one", "two")
    )
    assert one == two


def test_the_plain_script_trains_on_two_nodes(login, base, data, tmp_path):
    script = tmp_path / "train.sbatch"  # This cluster has no GPUs to ask for.
    script.write_text(
        (ROOT / "scripts/train.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", "")
    )
    environment = os.environ | {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "ACCELERATE_CONFIG": str(ROOT / "configs/accelerate/ddp-multi-node.yaml"),
    }
    arguments = words(
        "sft",
        model_name_or_path=base,
        dataset_name=data("cot"),
        max_steps=2,
        validation_count=0,
        output_dir="model",
    )
    login("sbatch", script, *arguments, cwd=tmp_path, env=environment)
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)
    assert "the checkpoint is in" in next(tmp_path.glob("slurm-*.out")).read_text()
    assert document(tmp_path / "model/run.json")["inputs"]["number of processes"] == "2"


def test_a_shard_that_never_starts_is_named(login, trained, tmp_path):
    options = {"shards": 2, "shard_launcher": "srun -N1 -n1 --exact", "shard_start_seconds": 8}
    command = program("eval", model=trained("cot"), count=2, out=tmp_path / "out", **options)
    script = f"{shlex.join(map(str, command))} 2>&1"
    said = login("salloc", "--nodes=1", "--ntasks=1", "bash", "-c", script, status=2)
    assert re.search("shard [01] did not start within 8 seconds", said)


def test_a_job_that_cannot_use_its_gpus_says_so(login, trained, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU that torch can use")
    command = program("eval", model=trained("cot"), count=2, out=tmp_path / "out")
    script = f"{shlex.join(map(str, command))} 2>&1"
    said = login("srun", "--gpus-per-node=1", "bash", "-c", script, status=2)
    assert "this job was given GPUs (CUDA_VISIBLE_DEVICES=0)" in said


def test_a_step_that_cannot_stop_in_time_is_requeued_all_the_same(login, tmp_path):
    study = {
        "tasks": ["gridworld"],
        "data": {"count": 5_000_000, "workers": 1},
        "sft": {"config": "configs/sft/tiny.yaml"},
        "methods": {"cot": {}},
        "cluster": {"warning_seconds": 4},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    login(*program("study", tmp_path / "study.yaml", "--slurm", out=tmp_path / "out"))
    wait_for((tmp_path / "out/data/cot/run.json").exists)
    [job] = login("squeue", "-h", "-t", "running", "-o", "%i").split()
    login("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: len(login("squeue", "-h", "-t", "pending").splitlines()) == 4, 30, 0.3)
    login("scancel", "--me")
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)


def test_smollm2_passes_the_smoke_scale_on_two_fsdp2_ranks(login, tmp_path):
    """On a CPU only small worlds and short rollouts are affordable; smoke itself keeps both."""
    narrow = {"bf16": True, "examples_per_step": 2, "candidates": 1}
    study = {
        "tasks": {"gridworld": {"task_options": {"train_size": 3, "test_size": 4}}},
        "models": {"smollm2": {"path": "HuggingFaceTB/SmolLM2-135M"}},
        "data": {"trace": "cot"},
        "sft": narrow | {"validation": {"max_new_tokens": 8}},
        "probe": {"max_new_tokens": 60},
        "grpo": narrow | {"num_generations": 2, "max_completion_length": 8, "use_vllm": True},
        "eval": {"engine": "vllm", "max_new_tokens": 8},
        "methods": {"pope": {"probe": {}, "grpo": {"guidance": "pope"}}},
        "cluster": {"nodes": 2, "accelerate": "configs/accelerate/fsdp2.yaml"},
    }
    Codec.load("HuggingFaceTB/SmolLM2-135M")  # The nodes are offline.
    hf_hub_download("HuggingFaceTB/SmolLM2-135M", "model.safetensors")
    read_checkpoint("HuggingFaceTB/SmolLM2-135M")
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    out = tmp_path / "out"
    command = program("study", tmp_path / "study.yaml", "--slurm", scale="smoke", out=out)
    assert login(*command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).count("job ") == 6
    wait_for(lambda: not login("squeue", "-h"), 1500, 2)
    logs = "".join(path.read_text()[-3000:] for path in out.glob("steps/*.log"))
    assert (out / "report/report.html").exists(), logs
    # The ranks share SFT's one candidate. GRPO's start is a second, so each rank takes one.
    for model, due in {"pope_sft": [(3, 2)], "pope": [(0, 1), (3, 1)]}.items():
        facts = document(out / f"models/{model}/run.json")["training"]
        assert (facts["backend"], facts["resumed_from"]) == ("FSDP", "checkpoint-1")
        assert facts["parameters_on_rank_0"] == pytest.approx(facts["parameters"] / 2, rel=0.01)
        points = document(out / f"models/{model}/secot.json")["validation"]
        assert [(point["step"], point["shares"]) for point in points] == due
    assert document(out / "probes/pope/summary.json")["count"] == 2
    assert document(out / "evals/pope/summary.json")["decoding"]["engine"] == "vllm"
