import os
import sys

import pytest
from slurm import cluster
from support import ROOT, SMALL, document, execute, program, rows, run, wait_for, words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def login():
    with cluster() as inside:
        yield lambda *command, **options: execute([*inside, *command], **options).stdout


def test_the_main_study_survives_a_cancelled_job_and_the_warning_signal(login, tmp_path):
    out = tmp_path / "my study"
    (tmp_path / "cluster.yaml").write_text("partition: work\naccount: lab\ntime: '20:00'\n")
    changes = {
        "tasks": {"gridworld": {"task_options": SMALL}},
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
    login("scancel", *jobs("running"))
    wait_for(lambda: not login("squeue", "-h"), pause=0.3)
    assert "unfinished           models/se-cot" in login(*study, "--status")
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


def test_an_evaluation_shards_over_nodes(login, trained, data, tmp_path):
    options = {
        "model": trained("cot"),
        "sizes": {"test": 6},
        "temperature": 1,
        "max_new_tokens": 80,
    }
    spread = program(
        "eval", shards=2, shard_launcher="srun -N1 -n1 --exact", out=tmp_path / "two", **options
    )
    login("salloc", "--nodes=2", *spread)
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
