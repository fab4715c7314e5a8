"""Two real processes under each shipped accelerate config, against one process."""

import os
import sys

import pytest
from support import (
    ROOT,
    assert_same_weights,
    document,
    execute,
    isolated,
    losses,
    plain_logprobs,
    program,
    run,
    words,
)

from secot.models.engine import EngineSettings, Query, open_engine

pytestmark = pytest.mark.slow

BACKENDS = {"ddp": "MULTI_CPU", "fsdp2": "FSDP", "zero2": "DEEPSPEED", "zero3": "DEEPSPEED"}
COMMON = {
    "max_steps": 3,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "validation_count": 0,
    "candidates": 1,
}


def launch(config, arguments, *options):
    on_cpu = {"use_cpu": False, "ddp_backend": "gloo", "bf16": False} if "zero" in config else {}
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 2, *options),
        *("--config_file", ROOT / f"configs/accelerate/{config}.yaml", ROOT / "tests/cpu_rank.py"),
        *arguments,
        *words("", **on_cpu)[1:],
    ]


@pytest.fixture(autouse=True)
def deepspeed_on_cpu(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")


@pytest.fixture(scope="module")
def job(base, trained, data, once):
    """A trainer's settings for each of two ranks, and the result of one process on both shares."""

    def make(trainer):
        if trainer == "sft":
            options = {
                "model_name_or_path": base,
                "dataset_name": data("se-cot"),
                "gradient_accumulation_steps": 2,
            }
            size = 2
        else:
            options = {
                "model_name_or_path": trained("cot"),
                "dataset_name": data("cot"),
                "num_generations": 4,
                "max_completion_length": 70,
                "temperature": 1.2,
            }
            size = 8
        options |= COMMON
        alone = once(
            f"alone-{trainer}",
            lambda out: run(
                trainer, output_dir=out, per_device_train_batch_size=2 * size, **options
            ),
        )
        return options | {"per_device_train_batch_size": size}, alone

    return make


def assert_matches(out, alone):
    for key in ("loss", "grad_norm", "reward"):
        assert losses(out, key) == pytest.approx(losses(alone, key), abs=2e-3, rel=2e-3)
    assert_same_weights(out, alone, 1e-4)


@pytest.mark.parametrize("config", BACKENDS)
@pytest.mark.parametrize("trainer", ["sft", "grpo"])
def test_two_ranks_shard_and_match_one_process(job, tmp_path, trainer, config):
    options, alone = job(trainer)
    out = tmp_path / "out"
    command = isolated(launch(config, words(trainer, output_dir=out, **options)))
    if trainer == "sft":
        stopped = execute(command, status=1, env=os.environ | {"SECOT_STOP_FILE": str(tmp_path)})
        assert "saved at step 1" in stopped.stderr
    execute(command)
    facts = document(out / "run.json")["training"]
    assert facts["backend"] == BACKENDS[config]
    assert facts["resumed_from"] == ("checkpoint-1" if trainer == "sft" else None)
    share = facts["parameters_on_rank_0"] / facts["parameters"]
    assert share == pytest.approx(0.5 if config in ("fsdp2", "zero3") else 1, abs=0.01)
    assert_matches(out, alone)
    query = Query((5, 6), tuple(range(7, 300)) * 3)
    with open_engine(str(out), EngineSettings(engine="vllm")) as engine:
        assert engine.score([query])[0].logprobs == pytest.approx(
            plain_logprobs(out, *query), abs=1e-3
        )


def test_one_job_across_two_launchers(job, tmp_path):
    options, alone = job("sft")
    arguments = words(
        "sft", output_dir=tmp_path, train_sampling_strategy="batch_rebalance", **options
    )
    meeting = ("--main_process_ip", "127.0.0.1", "--main_process_port", 29555)
    execute(
        isolated(
            *(launch("fsdp2-multi-node", arguments, "--machine_rank", n, *meeting) for n in (0, 1))
        )
    )
    assert_matches(tmp_path, alone)


def test_a_missing_rank_is_named_before_weights_load(job, tmp_path):
    world = {
        "WORLD_SIZE": "2",
        "RANK": "0",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29555",
    }
    command = program("sft", output_dir=tmp_path / "out", roll_call_seconds=1, **job("sft")[0])
    assert (
        "rank 1 did not start within 1 seconds"
        in execute(isolated(command), status=2, env=os.environ | world).stderr
    )
    assert not (tmp_path / "out").exists()
