"""`secot check`: the rehearsal, the shipped recipes, and agreement with the trainers."""

import json
import shutil
from contextlib import suppress

import pytest
from kernels import stand_in_for_flash_attention
from support import ROOT, public, random_model, refused, run, widened
from transformers import AutoConfig, AutoTokenizer

from secot.errors import UserError
from secot.models.packing import Continuation, Family
from secot.training.rehearsal import Step, rehearse
from secot.training.sft import SftSettings


@pytest.fixture
def checked(capsys, tmp_path):
    def check(*flags, **options):
        capsys.readouterr()
        with suppress(UserError):  # This machine's disk may be short.
            run("check", "--json", *flags, output_dir=tmp_path / "out", **options)
        assert not (tmp_path / "out").exists()
        return json.loads(capsys.readouterr().out)

    return check


@pytest.fixture(scope="module")
def longest_rows(once):
    """Under the stand-ins' tokenizer, these come within a few percent of 8,192 tokens."""
    options = {"task": "gridworld", "task_options": {"train_size": 20}, "count": 150}
    return once("longest-rows", lambda out: run("data", out=out, **options))


@pytest.mark.parametrize("shards", [None, 4])
def test_fake_tensors_take_what_real_ones_take(wide, shards):
    stand_in_for_flash_attention()
    config = AutoConfig.from_pretrained(wide)
    settings = SftSettings(model_name_or_path="m", dataset_name="d", output_dir="o")
    rows = [Family([1] * 50, [Continuation([2] * 200)] * 3)] * 2
    step = Step(settings, config, rows, accumulates=True, shards=shards, reference=True)
    fake, real = rehearse(step), rehearse(step, fake=False)
    assert fake[:2] == pytest.approx(real[:2], rel=0.03)
    assert fake.work == real.work
    assert fake.peak > 1.5 * fake.between_steps


def test_check_needs_no_weights(data, tmp_path, checked):
    model = shutil.copytree(public("qwen2.5/0.5B"), tmp_path / "model")
    options = {"model_name_or_path": model, "dataset_name": data("se-cot"), "num_train_epochs": 3}
    found = checked(config="configs/sft/qwen2.5-0.5b.yaml", gpus=2, **options)
    assert (found["effective_batch_size"], found["steps"]) == (16, 3)
    assert (found["per_device_train_batch_size"], found["gradient_accumulation_steps"]) == (2, 4)
    assert "<|im_end|>" in found["stop_tokens"]
    estimates = found["estimates"]
    assert estimates["parameters"] == 494_032_768
    # Weights and two moments; DDP's buckets are one more copy.
    parts, copy = estimates["gpu_memory_parts_gib"], 4 * 494_032_768 / 2**30
    assert (parts["rehearsed_state"], parts["backend"]) == pytest.approx((3 * copy, copy), abs=0.1)
    refused("too long", "check", max_length=50, output_dir=tmp_path / "out", **options)


def test_the_whole_table_comes_before_a_short_disk(base, data, tmp_path, capsys, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    options = {
        "model_name_or_path": base,
        "dataset_name": data("cot"),
        "output_dir": tmp_path / "o",
    }
    refused("GiB of disk.*choose another --output_dir", "check", **options)
    table = capsys.readouterr().out
    for label in ("gpu memory gib", "host memory gib", "disk gib", "rehearsed step", "formulas"):
        assert label in table


@pytest.mark.slow
def test_the_disk_formula_covers_what_a_run_writes(base, data, tmp_path, checked, monkeypatch):
    from secot.training import check, saving

    monkeypatch.setattr(check, "GIB", 2**20)
    out, sizes, real = tmp_path / "run", [], saving.remove

    def measured_remove(*paths):
        sizes.append(sum(path.stat().st_size for path in out.rglob("*") if path.is_file()))
        real(*paths)

    monkeypatch.setattr(saving, "remove", measured_remove)
    model = widened(base, tmp_path / "wide")
    options = {"model_name_or_path": model, "dataset_name": data("cot"), "bf16": True}
    options |= {"max_steps": 10, "save_steps": 1, "candidates": 5, "validation_count": 0}
    estimate = checked(**options)["estimates"]
    run("sft", output_dir=out, **options)
    assert max(sizes) / 2**20 == pytest.approx(estimate["disk_gib"], rel=0.03)
    assert max(sizes) < 35 * estimate["parameters"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"report_to": "comet_ml"}, "comet_ml is not installed"),
        ({"optim": "adamw_bnb_8bit"}, "bitsandbytes"),
        ({"use_liger_kernel": True}, "liger-kernel is not installed"),
        ({"use_peft": True, "lora_target_modules": ["x"]}, "lora_target_modules"),
        ({"max_blocks": 5}, "for tree mode"),
        ({"temperature": 0, "beta": 0}, "temperature must be above 0"),
        ({"beta": 0, "vllm_max_model_length": 99}, "would cut rollouts short"),
        ({"beta": 0, "examples_per_step": 9}, "one step needs 9 problems"),
    ],
)
def test_check_refuses_what_training_refuses(base, data, tmp_path, options, cause):
    options |= {"model_name_or_path": base, "dataset_name": data("cot")}
    for command in ("check", "grpo" if "beta" in options else "sft"):
        refused(cause, command, output_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_model_that_cannot_be_packed_is_estimated(base, data, tmp_path, checked):
    tokenizer, folder = AutoTokenizer.from_pretrained(base), tmp_path / "model"
    random_model("mistral", tokenizer, tied=False).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    found = checked(model_name_or_path=folder, dataset_name=data("cot"), examples_per_step=8)
    assert {"estimated_state", "estimated_step"} < found["estimates"]["gpu_memory_parts_gib"].keys()


EIGHT = {"gpus": 8, "sharding": "fsdp2"}
SMALL_CARDS = EIGHT | {"gpu_gib": 40}
JOBS = {
    "sft/llama-3-8b": [SMALL_CARDS, EIGHT | {"gpus": 64, "examples_per_step": 64}],
    "sft/qwen2.5-7b": [SMALL_CARDS],
    "sft/qwen2.5-3b": [SMALL_CARDS, {}],
    "sft/qwen2.5-1.5b": [{"gpus": 8}, {"gpu_gib": 40}],
    "sft/qwen2.5-0.5b": [{"gpus": 8, "gpu_gib": 40}],
    "sft/one-24gb-gpu": [{"gpus": 8}, {"gpu_gib": 24}],
    "grpo/llama-3-8b": [EIGHT, EIGHT | {"gpus": 64}],
    "grpo/llama-3-8b-40gb": [SMALL_CARDS],
    "grpo/qwen2.5-7b": [EIGHT],
    "grpo/qwen2.5-7b-40gb": [SMALL_CARDS],
    "grpo/qwen2.5-1.5b": [SMALL_CARDS, {}],
}
"""What fits a 40 GB card with its share of vLLM also fits one of 80."""


def test_every_gpu_recipe_is_rehearsed():
    recipes = {f"{p.parent.name}/{p.stem}" for p in ROOT.glob("configs/[sg][fr]*/*.yaml")}
    assert recipes - JOBS.keys() == {"sft/tiny", "sft/smollm2-135m", "grpo/tiny"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "job"), [(recipe, job) for recipe, jobs in JOBS.items() for job in jobs], ids=str
)
def test_a_shipped_recipe_leaves_a_tenth_of_the_card_free(hub, longest_rows, checked, recipe, job):
    grpo = {"task": "gridworld", "count": 300}
    data = grpo if "grpo" in recipe else {"dataset_name": longest_rows, "too_long": "drop"}
    found = checked(config=f"configs/{recipe}.yaml", **job, **data)
    assert found["longest_tokens"] > (4096 if "grpo" in recipe else 7700)
    assert found["estimates"]["gpu_memory_gib"] <= 0.9 * job.get("gpu_gib", 80)
    assert found["estimates"]["host_memory_gib"] < 250
    assert found["examples_per_step"] == job.get("examples_per_step", 16)
    assert all("of disk" in problem for problem in found["problems"])


@pytest.mark.slow
def test_the_named_settings_do_make_a_run_fit(hub, data, checked):
    options = {"config": "configs/sft/qwen2.5-7b.yaml", "dataset_name": data("se-cot"), "gpus": 32}
    found = checked(**options)
    assert not found["estimates"]["fits"]
    idle, memory = found["problems"][:2]
    assert "would leave 16 of 32 GPUs idle" in idle
    flags = [*idle.partition("with ")[2].split(), *memory.partition("it fits with ")[2].split()]
    assert flags == ["--examples_per_step", "32", "--sharding", "fsdp2"]
    assert all("of disk" in problem for problem in checked(*flags, **options)["problems"])
