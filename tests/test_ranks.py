"""Two real processes under each shipped accelerate config, against one process."""

import os
import sys

import pytest
from support import (
    ROOT,
    assert_same_weights,
    base_model,
    document,
    execute,
    isolated,
    losses,
    plain_logprobs,
    program,
    run,
    widened,
    words,
)

from secot.engines.base import Query
from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings

pytestmark = pytest.mark.slow

BACKENDS = {"ddp": "MULTI_GPU", "fsdp2": "FSDP", "zero2": "DEEPSPEED", "zero3": "DEEPSPEED"}
COMMON = {
    "max_steps": 3,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,
    "logging_steps": 1,
    "validation_count": 0,
    "candidates": 1,
}


def launch(config, arguments, *options, script="cpu_rank.py"):
    on_cpu = {"use_cpu": False, "ddp_backend": "gloo", "bf16": False} if "zero" in config else {}
    return [
        *(sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 2, *options),
        *("--config_file", ROOT / f"configs/accelerate/{config}.yaml", ROOT / "tests" / script),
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


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied-lora"])
def test_unequal_shares_and_a_resume_in_a_later_epoch_match_one_process(data, tmp_path, tied):
    model = widened(base_model(tmp_path / "base", tied=tied), tmp_path / "wide")
    options = COMMON | {"model_name_or_path": model, "dataset_name": data("se-cot-tree")}
    options |= {"examples_per_step": 5, "max_steps": 5, "use_peft": tied}
    alone = run("sft", output_dir=tmp_path / "alone", per_device_train_batch_size=5, **options)
    out = tmp_path / "out"
    arguments = words("sft", output_dir=out, per_device_train_batch_size=1, **options)
    command = isolated(launch("fsdp2", arguments))
    execute(command, status=1, env=os.environ | {"SECOT_STOP_AT_STEP": "3"})
    execute(command)
    assert document(out / "run.json")["training"]["examples_per_step"] == 5
    assert_matches(out, alone)


def test_grpo_on_two_ranks_resumes_in_a_later_epoch_inside_reused_rollouts(job, tmp_path):
    options = job("grpo")[0] | {"num_iterations": 2, "max_steps": 7}
    alone = options | {"per_device_train_batch_size": 16}
    run("grpo", output_dir=tmp_path / "alone", **alone)
    command = isolated(launch("ddp", words("grpo", output_dir=tmp_path / "out", **options)))
    execute(command, status=1, env=os.environ | {"SECOT_STOP_AT_STEP": "5"})
    execute(command)
    assert_matches(tmp_path / "out", tmp_path / "alone")


@pytest.mark.parametrize("group", [1, 2], ids=["an-engine-each", "one-engine-for-both"])
def test_grpo_as_a_real_model_takes_it(wide, data, tmp_path, group):
    """FSDP2 in bfloat16, the fused head, accumulation, a reference model and colocated vLLM."""
    options = COMMON | {"model_name_or_path": wide, "dataset_name": data("cot"), "bf16": True}
    options |= {"examples_per_step": 4, "num_generations": 4, "per_device_train_batch_size": 4}
    options |= {"max_completion_length": 70, "temperature": 1.2, "gradient_checkpointing": True}
    options |= {"use_vllm": True, "vllm_tensor_parallel_size": group, "no_signal_steps": 0}
    if group == 1:
        options |= {"guidance": "pope", "guidance_place": "reply", "hard_rollouts": 2}
        options |= {"validation_count": 3, "validation": {"engine": "vllm"}}
    out = tmp_path / "out"
    arguments = words("grpo", output_dir=out, **options)
    execute(isolated(launch("fsdp2", arguments, script="watched_rank.py")), cwd=tmp_path)
    seen = [document(tmp_path / f"rank-{rank}.json") for rank in (0, 1)]
    for rank in seen:
        assert rank["mapped_when_sharded"] == [True, True]
        assert rank["policy"] == {"sharded": True, "types": ["torch.float32"]}
        assert rank["reference"] == {"sharded": True, "types": ["torch.bfloat16"]}
        assert rank["unsharded_gradients"] == [0] * 6
    assert (seen[0]["seeds"] == seen[1]["seeds"]) == (group == 2)
    assert max(losses(out, "sampling/sampling_logp_difference/mean")) < 0.05
    if group == 1:
        assert [rank["searched"] for rank in seen] == [4, 4]
        points = document(out / "secot.json")["validation"]
        assert [(p["step"], p["count"], p["engine"]) for p in points] == [
            (0, 3, "vllm"),
            (3, 3, "vllm"),
        ]


def test_no_rank_times_out_while_another_prepares(job, tmp_path):
    options = job("sft")[0] | {"ddp_timeout": 8, "max_steps": 1}
    options |= {"validation_count": 3, "validation": {"max_new_tokens": 8}}
    arguments = words("sft", output_dir=tmp_path / "out", **options)
    command = isolated(launch("zero2", arguments, script="watched_rank.py"))
    execute(command, cwd=tmp_path, env=os.environ | {"SLOW_PREPARE": "10"})
    assert document(tmp_path / "out/run.json")["status"] == "complete"
    [point] = document(tmp_path / "out/secot.json")["validation"]
    assert (point["count"], point["shares"]) == (3, 2)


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
