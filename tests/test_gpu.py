"""What only a GPU runs: FlashAttention, the head, compiled blocks, bfloat16 training, and NCCL."""

import gc
import sys
from random import Random

import pytest
import torch
from packings import KINDS, assert_same_gradient, families_of, packed, stock_loss, twins
from support import (
    ROOT,
    document,
    execute,
    free_port,
    losses,
    plain_logprobs,
    program,
    public,
    random_model,
    run,
    words,
)
from transformers import AutoTokenizer, TrainerCallback

from secot.models import head, lean
from secot.models.attention import load_model
from secot.models.packing import Continuation, Family, Packing
from secot.training import sft_start, sft_trainer
from secot.training.corpus import Corpus
from secot.training.sft import SftSettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

STEPS = {"max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1}
STEPS |= {"candidates": 1, "validation_count": 0}


@pytest.mark.parametrize("branches", [1, 40])
def test_packed_rows_in_bfloat16_have_the_logprobs_of_single_rows(base, branches):
    random = Random(0)

    def tokens():
        return random.choices(range(300), k=random.randint(1, 200))

    families = [
        Family(tokens(), [Continuation(tokens()) for _ in range(branches)]) for _ in range(3)
    ]
    expected = [
        value
        for family in families
        for branch in family.branches
        for value in plain_logprobs(base, family.prompt, branch.ids)
    ]
    model = load_model(str(base), "float32").cuda()
    with torch.autocast("cuda", torch.bfloat16):
        found, _ = Packing(families, "cuda").logprobs(model, model.config.vocab_size)
    assert found.tolist() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("way", ["trl's forward", "lean", "compiled", "compiled and recomputed"])
def test_every_kind_of_packing_has_the_stock_gradient(way):
    stock, ours = twins(device="cuda", tie_word_embeddings=True)
    for kind in KINDS:
        families = families_of(kind, scale=15)
        packing = packed(families, "cuda")
        if way == "trl's forward":
            with torch.autocast("cuda", torch.bfloat16):
                found = -packing.logprobs(ours, 333)[0].sum()
        else:
            found = lean.summed_loss(ours, packing, "recomputed" in way, "compiled" in way)
        assert packing.tables
        assert_same_gradient(stock, stock_loss(stock, families), ours, found, 0.06)


@pytest.mark.parametrize("vocabulary", [333, 128_260])
def test_the_heads_kernel_is_torchs_cross_entropy(vocabulary):
    logits = 5 * torch.randn(50, vocabulary + 60, dtype=torch.bfloat16)
    targets = torch.randint(vocabulary, (50,))
    logits[0, targets[0]], logits[1, targets[1]] = 300, -300
    on_gpu = logits.cuda()
    found = head.logits_to_gradient(on_gpu, targets.cuda(), vocabulary)
    expected = head.logits_to_gradient(logits, targets, vocabulary)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(on_gpu.cpu(), logits, atol=1e-6, rtol=0.01)


def trainer_of(base, folder, out, **options):
    paths = {"model_name_or_path": str(base), "dataset_name": folder, "output_dir": out}
    settings = SftSettings.of(
        STEPS | paths | {"examples_per_step": 8, "plan_passes": True} | options
    )
    settings.work.mkdir(parents=True)
    sft_start.prepare(settings, Corpus.open(folder, None))
    return sft_trainer.build(settings, settings.config())


def logged_losses(trainer):
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("options", [{}, {"use_peft": True, "frozen_dtype": "bfloat16"}], ids=str)
def test_compiled_steps_never_wait_and_have_the_losses_of_float32(base, data, tmp_path, options):
    folder, options = data("se-cot-tree"), options | {"max_steps": 6, "logging_steps": 6}
    trainer = trainer_of(base, folder, tmp_path / "lean", compile_blocks=True, **options)

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < 6 else "default")

    trainer.add_callback(Watch())
    try:
        found = logged_losses(trainer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.plan.compiled
    exact = trainer_of(base, folder, tmp_path / "exact", bf16=False, **options)
    assert found == pytest.approx(logged_losses(exact), rel=0.01)


def test_a_step_that_runs_out_of_memory_is_taken_in_smaller_passes(base, tmp_path):
    folder = run("data", task="gridworld", trace="cot", count=128, out=tmp_path / "data")
    options = {"examples_per_step": 128, "max_steps": 2}
    roomy, trainer = (trainer_of(base, folder, tmp_path / n, **options) for n in ("roomy", "tight"))
    planned, total = trainer.plan, torch.cuda.mem_get_info()[1]
    torch.cuda.reset_peak_memory_stats()
    expected = logged_losses(roomy)
    gc.collect()
    torch.cuda.empty_cache()
    step = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 0.6 * step) / total)
    try:
        assert logged_losses(trainer) == pytest.approx(expected, rel=0.002)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert trainer.plan.tokens < planned.tokens


@pytest.mark.parametrize(("trace", "qwen"), [("se-cot-tree", False), ("se-cot", True)])
def test_training_has_the_losses_of_a_cpu(base, data, tmp_path, trace, qwen):
    if qwen:
        base, tokenizer = tmp_path / "base", AutoTokenizer.from_pretrained(public("qwen2.5/0.5B"))
        random_model("qwen2", tokenizer, tied=True).save_pretrained(base)
        tokenizer.save_pretrained(base)
    options = STEPS | {"model_name_or_path": base, "dataset_name": data(trace)}
    gpu = run("sft", output_dir=tmp_path / "gpu", **options)
    hidden = ["env", "CUDA_VISIBLE_DEVICES="]
    execute([*hidden, *program("sft", output_dir=tmp_path / "cpu", **options)])
    assert document(gpu / "run.json")["training"]["compute_dtype"] == "bfloat16"
    assert losses(gpu) == pytest.approx(losses(tmp_path / "cpu"), rel=0.01)


@pytest.mark.parametrize("lora", [False, True])
def test_fsdp2_over_nccl_has_the_losses_of_a_plain_process(base, data, tmp_path, lora):
    options = STEPS | {"model_name_or_path": base, "dataset_name": data("cot"), "use_peft": lora}
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 1]
    launch += ["--config_file", ROOT / "configs/accelerate/fsdp2.yaml"]
    launch += ["--main_process_port", free_port(), "-m", "secot"]
    execute([*launch, *words("sft", output_dir=tmp_path / "fsdp", **options)])
    plain = run("sft", output_dir=tmp_path / "plain", **options)
    assert document(tmp_path / "fsdp/run.json")["training"]["backend"] == "FSDP"
    assert losses(tmp_path / "fsdp") == pytest.approx(losses(plain), rel=0.01)
