import os
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    SMALL,
    assert_same_weights,
    document,
    execute,
    free_port,
    gsm8k_source,
    isolated,
    losses,
    program,
    refused,
    rows,
    run,
    vllm_server,
    weights,
)

from secot.errors import Interrupted, UserError
from secot.files import write_json, write_rows
from secot.settings import read_config
from secot.training import grpo_start, grpo_trainer
from secot.training.grpo import GrpoSettings
from secot.training.grpo_problems import Problems

QUICK = {
    "max_steps": 3,
    "num_generations": 4,
    "per_device_train_batch_size": 16,
    "max_completion_length": 70,
    "temperature": 1.2,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "validation_count": 0,
    "candidates": 1,
}


@pytest.fixture
def options(trained, data):
    return QUICK | {"model_name_or_path": str(trained("cot")), "dataset_name": data("cot")}


def built(options, out, **more):
    settings = GrpoSettings.of(options | more | {"output_dir": out})
    problems, config = Problems(settings), settings.config()
    settings.work.mkdir(parents=True)
    grpo_start.prepare(problems, config)
    return grpo_trainer.build(problems, config)


def test_a_gold_trace_earns_the_reward_from_the_prompt_that_sft_used(options, data, tmp_path):
    trainer = built(options, tmp_path)
    row = rows(data("cot") / "train.jsonl")[2]
    ids = trainer.codec.completion_ids(row["completion"][0]["content"])
    assert trainer.correct(["2 0"] * 3, [ids, ids[:-1], ids[:-6] + ids[-4:]]) == [1, 0, 0]
    assert trainer._tokenize_prompts(["2 0"])[0] == [list(trainer.codec.prompt_ids(row["prompt"]))]


def test_drafts_leave_the_rollouts_as_they_are(options, tmp_path):
    trainer = built(options, tmp_path, temperature=0.7, bf16=False)
    prompts, _ = trainer._tokenize_prompts([f"{n} 0" for n in range(4) for _ in range(4)])
    passes = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
    drafted, fewer = trainer._from_transformers(prompts), len(passes)
    trainer._drafts = {}
    assert trainer._from_transformers(prompts) == drafted
    assert fewer < len(passes) - fewer


def test_a_pass_takes_one_group_and_computes_alike_rollouts_once(options, tmp_path):
    passes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    trainer = built(options, tmp_path, max_steps=1, no_signal_steps=0, **passes)
    replies = [[5] * length for _ in range(4) for length in (3, 7, 3, 11)]
    trainer._from_transformers = lambda *_: (replies, None, None)
    tokens = []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    trainer.train()
    prompts, _ = trainer._tokenize_prompts([f"{n} 0" for n in range(len(trainer.plans))])
    assert len(tokens) == 4
    assert set(tokens) <= {len(prompt) - 1 + 3 + 7 + 11 for prompt in prompts}


@pytest.mark.parametrize(("temperature", "fused"), [(0.7, False), (1.3, False), (0.7, True)])
def test_log_probabilities_and_gradients_are_the_stock_trainers(
    options, wide, tmp_path, monkeypatch, temperature, fused
):
    from trl import GRPOTrainer

    if fused:
        options["model_name_or_path"] = str(wide)
        monkeypatch.setattr("secot.models.packing._LOGITS_AT_ONCE", 0)
    trainer = built(options, tmp_path, temperature=temperature, bf16=False)
    ids = torch.randint(300, (4, 40), generator=torch.Generator().manual_seed(0))
    ids[2, :10], mask = ids[0, :10], torch.ones(4, 40, dtype=torch.long)
    mask[1, :3], mask[2, 25:], mask[3, 11:] = 0, 0, 0
    ids, mask = ids[[0, 1, 2, 3, 0]], mask[[0, 1, 2, 3, 0]]
    ids, mask, found = ids.to(trainer.args.device), mask.to(trainer.args.device), []
    for cls in (type(trainer), GRPOTrainer):
        logprobs = (
            cls._get_per_token_logps_and_entropies(trainer, trainer.model, ids, mask, 30)[0]
            * mask[:, 10:]
        )
        found.append(
            [logprobs, *torch.autograd.grad(logprobs.mean(), list(trainer.model.parameters()))]
        )
    torch.testing.assert_close(found[0], found[1], atol=2e-4, rtol=1e-3)


def test_one_seed_repeats_across_a_resume_and_two_seeds_differ(options, tmp_path, monkeypatch):
    first, other = (
        run("grpo", seed=seed, output_dir=tmp_path / str(seed), **options) for seed in (0, 1)
    )
    assert losses(first, "completions/mean_length") != losses(other, "completions/mean_length")
    assert not torch.equal(weights(first)["lm_head.weight"], weights(other)["lm_head.weight"])
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SECOT_STOP_FILE", str(tmp_path))
        run("grpo", output_dir=tmp_path / "broken", **options)
    assert_same_weights(run("grpo", output_dir=tmp_path / "broken", **options), first)
    assert len(losses(first, "unguided/all_wrong")) == len(losses(first, "unguided/all_right")) == 3


@pytest.mark.parametrize("reuse", [{"num_iterations": 2}, {"steps_per_generation": 2}], ids=str)
@pytest.mark.slow
def test_a_resume_inside_a_reused_batch_of_rollouts_changes_nothing(
    options, tmp_path, monkeypatch, reuse
):
    reuse = reuse | {"bf16": False}
    unbroken = run("grpo", output_dir=tmp_path / "unbroken", **options | reuse)
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="step 1"):
        patch.setenv("SECOT_STOP_FILE", str(tmp_path))
        run("grpo", output_dir=tmp_path / "broken", **options | reuse)
    assert_same_weights(run("grpo", output_dir=tmp_path / "broken", **options | reuse), unbroken)


@pytest.mark.parametrize(
    "more", [{}, pytest.param({"use_peft": True, "bf16": True}, marks=pytest.mark.slow)], ids=str
)
def test_a_run_that_does_harm_exports_its_start(options, tmp_path, monkeypatch, capsys, more):
    options |= {"max_steps": 2, "learning_rate": 0.5, "validation_count": 3, **more}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SECOT_STOP_AT_STEP", "1")
        run("grpo", output_dir=tmp_path, **options)
    # The start solves only the worlds that it knows by heart, so it is validated on those.
    known = [row["problem"] for row in rows(options["dataset_name"] / "train.jsonl")]
    write_rows(tmp_path / "work/validation.jsonl", known)
    run("grpo", output_dir=tmp_path, **options)
    record = document(tmp_path / "secot.json")
    start, last = record["validation"]
    assert (record["step"], start["step"], last["step"]) == (0, 0, 2)
    assert start["rate"] > last["rate"]
    assert_same_weights(tmp_path, Path(options["model_name_or_path"]))
    assert "exported step 0, the starting weights" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_ties_with_its_start_exports_what_it_trained(options, tmp_path):
    options |= {"max_steps": 1, "learning_rate": 0, "validation_count": 1, "no_signal_steps": 0}
    record = document(run("grpo", output_dir=tmp_path, **options) / "secot.json")
    assert (record["step"], [point["step"] for point in record["validation"]]) == (1, [0, 1])


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/grpo/*")), ids=lambda path: path.name)
def test_every_shipped_recipe_validates_against_its_start(path):
    settings = GrpoSettings.of({"model_name_or_path": "m", "output_dir": "o"} | read_config(path))
    assert settings.validation_count >= 200


def test_a_recipes_problems_per_step_hold_on_any_number_of_gpus():
    paths = {"output_dir": "o"}
    settings = GrpoSettings.of(read_config("configs/grpo/llama-3-8b.yaml") | paths)
    cuts = [tuple(settings.batches(gpus)) for gpus in (1, 8, 64)]
    assert cuts == [(4, 32, 128), (4, 4, 128), (2, 1, 128)]
    with pytest.raises(UserError, match=r"do not divide among 24 GPUs.*--examples_per_step 18"):
        settings.batches(24)
    spread = settings.model_copy(update={"vllm_tensor_parallel_size": 4})
    with pytest.raises(UserError, match="must divide a node's 2 GPUs"):
        spread.check_trainer_options(8, per_node=2)


@pytest.mark.slow
def test_a_missing_rollout_server_is_one_line_before_the_model_is_prepared(options, tmp_path):
    server = {"vllm_mode": "server", "vllm_server_base_url": f"http://127.0.0.1:{free_port()}"}
    out = tmp_path / "out"
    refused("no rollout server answers", "grpo", use_vllm=True, output_dir=out, **options | server)
    assert not out.exists()


@pytest.mark.parametrize("task", ["gridworld", "game24", "gsm8k", "prontoqa"])
def test_a_run_without_signal_stops_and_says_why(base, tmp_path, task):
    known = {"gridworld": SMALL, "gsm8k": gsm8k_source(tmp_path), "prontoqa": {"train_hops": 1}}
    options = QUICK | {
        "task": task,
        "task_options": known.get(task, {}),
        "count": 4,
        "max_completion_length": 4,
    }
    refused(
        "no learning signal in 3 steps: every rollout fails",
        "grpo",
        model_name_or_path=base,
        output_dir=tmp_path / "out",
        **options,
    )


@pytest.mark.parametrize("guidance", ["pope", "curriculum"])
def test_hard_problems_get_guidance_and_it_is_logged_apart(options, tmp_path, guidance):
    del options["dataset_name"]
    more = {
        "guidance_place": "reply",
        "count": 16,
        "hard_rollouts": 8,
        "use_peft": guidance == "pope",
        "no_signal_steps": 0,
    }
    run("grpo", guidance=guidance, output_dir=tmp_path, **options, **more)
    hard = [row for row in rows(tmp_path / "plan.jsonl") if not row["in_reach"]]
    assert 0 < len(hard) == document(tmp_path / "secot.json")["hard_problems"] < 16
    assert all(row["curriculum"] == list(range(row["guidance_steps"], -1, -1)) for row in hard)
    assert losses(tmp_path, "guided/all_wrong")
    assert losses(tmp_path, "unguided/all_wrong")


def test_guidance_stands_in_the_prompt_and_shortens_to_nothing(options, data, tmp_path):
    problems = [row["problem"] for row in rows(data("cot") / "train.jsonl")]
    plan = [
        {"problem": p, "in_reach": False, "guidance_steps": 2, "curriculum": [2, 1, 0]}
        for p in problems
    ]
    write_json(tmp_path / "plan.json", plan)
    trainer = built(
        options,
        tmp_path / "out",
        dataset_name=None,
        plan=tmp_path / "plan.json",
        guidance="curriculum",
    )
    trainer.state.max_steps, steps = 3, []
    for trainer.state.global_step in range(3):
        prompts = [
            trainer.codec.decode(ids)
            for ids in trainer._tokenize_prompts([f"{n} 1" for n in range(8)])[0]
        ]
        steps.append(
            max(prompt.partition("Partial solution:")[2].count("Step ") for prompt in prompts)
        )
    assert steps == [2, 1, 0]


def test_sampling_that_would_skew_the_ratio_is_refused(options, tmp_path):
    refused("top_p cannot be set", "grpo", top_p=0.9, output_dir=tmp_path, **options)


def assert_rollouts_came_from_the_trainers_weights(out):
    gaps = losses(out, "sampling/sampling_logp_difference/max")
    assert len(gaps) == 3
    assert max(gaps) < 1e-3 < losses(out, "kl")[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [{"temperature": 1.3}, {"temperature": 1.6, "use_peft": True}], ids=["full", "lora"]
)
def test_colocated_vllm_follows_the_trainer_through_steps_and_a_resume(options, tmp_path, more):
    command = program(
        "grpo", use_vllm=True, output_dir=tmp_path, **options | more | {"learning_rate": 0.01}
    )
    execute(isolated(command), status=75, env=os.environ | {"SECOT_STOP_FILE": str(tmp_path)})
    execute(isolated(command))
    assert_rollouts_came_from_the_trainers_weights(tmp_path)


@pytest.mark.slow
def test_colocated_vllm_repeats_one_seed_and_two_seeds_differ(options, tmp_path):
    more = {"use_vllm": True, "shuffle_dataset": False, "max_steps": 1, "temperature": 2}
    outs = [tmp_path / str(n) for n in range(3)]
    for out, seed in zip(outs, (0, 0, 1), strict=True):
        execute(
            isolated(
                program(
                    "grpo", seed=seed, output_dir=out, **options | more | {"no_signal_steps": 0}
                )
            )
        )
    first, again, other = (losses(out, "entropy") for out in outs)
    assert first == again != other


@pytest.mark.slow
def test_a_vllm_server_follows_the_trainer(options, tmp_path):
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    # Without a GPU, only an adapter can be sent to a server.
    with vllm_server(
        options["model_name_or_path"], "--enable-lora", "--max-loras=2", **switches
    ) as url:
        more = {
            "vllm_mode": "server",
            "vllm_server_base_url": url,
            "learning_rate": 0.01,
            "use_peft": True,
            "temperature": 1.6,
        }
        run("grpo", use_vllm=True, output_dir=tmp_path, **options | more)
    assert_rollouts_came_from_the_trainers_weights(tmp_path)


def test_the_search_for_hard_problems_outlives_an_error(options, tmp_path):
    refused(
        "one step needs 4 hard problems",
        "grpo",
        only_hard=True,
        hard_rollouts=16,
        output_dir=tmp_path,
        **options,
    )
    assert len(rows(tmp_path / "work/search.jsonl")) == 8
