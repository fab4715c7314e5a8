"""SFT's passes: their gradients, how a step is cut into them, and the work that they do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernels import stand_in_for_flash_attention
from packings import KINDS, assert_same_gradient, families_of, packed, stock_loss, twins
from support import assert_same_weights, refused, run

from secot.models import flash, head, kernel_checks, lean
from secot.models.packing import Continuation, Family, Packing
from secot.planning.shape import GIB, Shape
from secot.planning.speed import Card, pass_flops
from secot.training import sft_start, sft_trainer
from secot.training.corpus import Corpus
from secot.training.costs import CUDA_BYTES, HEADROOM, Hardware, Lengths, Workload
from secot.training.fitting import plan_passes, rows_of_size
from secot.training.passes import Plan, cut, tokens_of
from secot.training.rehearsal import CountedWork, Step, rehearse
from secot.training.sft import SftSettings

stand_in_for_flash_attention()
PATHS = {"model_name_or_path": "m", "dataset_name": "d", "output_dir": "o"}
QUICK = {"candidates": 1, "validation_count": 0}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_packing_has_the_stock_gradient(kind):
    (stock, ours), families = twins(), families_of(kind)
    by_spans = -packed(families).logprobs(ours, 333)[0].sum()
    assert_same_gradient(stock, stock_loss(stock, families), ours, by_spans, 1e-4)
    in_one_call = lean.summed_loss(ours, packed(families, like_gpu=True), False, False)
    assert_same_gradient(stock, stock_loss(stock, families), ours, in_one_call, 0.06)


@pytest.mark.parametrize("model_type", lean.MODEL_TYPES)
def test_a_lean_pass_is_the_models_own(model_type, monkeypatch):
    monkeypatch.setattr(head, "_LOGITS_AT_ONCE", 1)  # The targets then take several chunks.
    stock, ours = twins(model_type, tie_word_embeddings=model_type == "qwen2")
    families = families_of("trees with an opening")
    found = lean.summed_loss(ours, packed(families, like_gpu=True), model_type == "llama", True)
    assert lean.is_plain(ours.config)
    assert_same_gradient(stock, stock_loss(stock, families), ours, found, 0.06)


def test_a_kernel_that_is_wrong_or_broken_is_not_used(monkeypatch, capsys):
    passes, cpu = kernel_checks.passes.__wrapped__, torch.device("cpu")
    assert passes(kernel_checks.attention, cpu) and passes(kernel_checks.output_head, cpu)
    monkeypatch.setattr(flash, "_copies", lambda tensor, sources: tensor[sources.flip(0)])
    assert not passes(kernel_checks.attention, cpu)
    assert not passes(kernel_checks.attention, torch.device("meta"))
    assert "the fast attention fails on cpu (its results are wrong)" in capsys.readouterr().err


def test_large_scores_are_not_rounded_on_a_cpu():
    torch.manual_seed(0)
    rows = [(torch.randn(1, 2, 40, 16) + shift).bfloat16() for shift in (8, 8, 0)]
    packing = Packing([Family([0] * 20, [Continuation([0] * 21)])])
    packing.for_gpu = False
    exact = packing.attend(0, *(row.float() for row in rows), None)
    assert (packing.attend(0, *rows, None) - exact).norm() < 0.01 * exact.norm()


def test_an_opening_is_computed_once():
    families = families_of("trees with an opening")
    assert packed(families).ids.shape[1] == sum(map(tokens_of, families)) - 2 * 23


@pytest.mark.slow
def test_one_compilation_serves_every_block_and_every_packing():
    graphs, (stock, ours) = [], twins()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        for kind in KINDS:
            packing = packed(families_of(kind), like_gpu=True)
            assert packing.tables
            packing.like_gpu = False
            found = lean.summed_loss(ours, packing, kind == "trees", compiled=True)
            assert_same_gradient(stock, stock_loss(stock, families_of(kind)), ours, found, 0.06)
    assert len(graphs) == 1


@given(
    st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 200), st.integers(1, 9)
)
def test_a_cut_keeps_every_row_and_both_limits(lengths, tokens, most_rows):
    rows = [Family([0] * 6, [Continuation([n] * length)]) for n, length in enumerate(lengths)]
    passes = cut(rows, Plan(tokens, most_rows), opening=5)
    assert sorted(row.branches[0].ids[0] for part in passes for row in part) == [*range(len(rows))]
    for part in passes:
        assert len(part) <= most_rows
        assert len(part) == 1 or Packing(part, opening=5).ids.shape[1] <= tokens
    assert (len(passes) == 1) >= (5 + sum(lengths) <= tokens and len(rows) <= most_rows)


@pytest.mark.slow
def test_passes_of_any_size_train_the_same_weights(base, tmp_path):
    folder = run("data", task="gridworld", trace="direct", count=5, out=tmp_path / "data")
    options = QUICK | {"model_name_or_path": base, "dataset_name": folder, "examples_per_step": 4}
    options |= {"optim": "sgd", "learning_rate": 0.5, "warmup_steps": 0, "max_grad_norm": 0}
    options |= {"bf16": False}
    alone = run("sft", output_dir=tmp_path / "alone", per_device_train_batch_size=1, **options)
    shared = run("sft", output_dir=tmp_path / "shared", tokens_per_pass=1500, **options)
    assert_same_weights(alone, shared, 1e-5)
    refused("for one process", "check", gpus=2, tokens_per_pass=9, output_dir=tmp_path, **options)


def test_a_diverged_run_names_its_first_bad_step(base, data, tmp_path):
    options = QUICK | {"model_name_or_path": base, "dataset_name": data("direct"), "max_steps": 4}
    options |= {"optim": "sgd", "learning_rate": 1e38, "warmup_steps": 0, "max_grad_norm": 0}
    options |= {"weight_decay": 0, "logging_steps": 100}
    refused("the loss is nan at step [23];", "sft", output_dir=tmp_path / "out", **options)


@pytest.fixture
def trainer(base, data, tmp_path, monkeypatch):
    """It takes a GPU's path, and all eight trees in a step."""
    paths = {"model_name_or_path": str(base), "dataset_name": data("se-cot-tree")}
    settings = SftSettings.of(
        paths | {"output_dir": tmp_path, "examples_per_step": 8, "plan_passes": True}
    )
    settings.work.mkdir()
    sft_start.prepare(settings, Corpus.open(data("se-cot-tree"), None))
    trainer = sft_trainer.build(settings, settings.config())
    trainer.plan = Plan(10**6, lean=True)
    monkeypatch.setattr("secot.models.packing.has_flash", lambda _: True)
    return trainer


def test_a_step_that_fails_starts_again_and_counts_no_pass_twice(trainer, monkeypatch):
    inputs, weight = next(iter(trainer.get_train_dataloader())), trainer.model.lm_head.weight
    for _ in range(2):
        expected, gradient = trainer.training_step(trainer.model, inputs, 100), weight.grad
    trainer.state.global_step += 1
    trainer.model.zero_grad()
    trainer.training_step(trainer.model, inputs, 100)
    most, real = 2 * max(map(tokens_of, inputs["batch"].rows)), head.SummedLoss.apply

    def within_memory(hidden, *rest):
        if len(hidden) > most // 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(hidden, *rest)

    monkeypatch.setattr(head.SummedLoss, "apply", within_memory)
    monkeypatch.setattr(lean, "_compiled", lambda: 1 / 0)
    trainer.plan = Plan(3 * most, lean=True, compiled=True)
    found = trainer.training_step(trainer.model, inputs, 100)
    assert trainer.plan.tokens < 3 * most and not trainer.plan.compiled
    assert found.item() == pytest.approx(expected.item(), rel=1e-3)
    assert (weight.grad - gradient).norm() < 0.02 * gradient.norm()


def test_a_step_never_waits_and_attends_once_a_layer(trainer):
    inputs = next(iter(trainer.get_train_dataloader()))
    with CountedWork() as counted:
        targets = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        trainer.training_step(trainer.model, inputs, targets)
    assert (counted.work.attention_calls, counted.work.host_waits) == (2, 0)
    with CountedWork() as counted:
        trainer._refuse_divergence()
    assert counted.work.host_waits == 1


def test_the_trainers_own_loop_reads_nothing_back_between_logs(trainer):
    counted, waits = CountedWork(), []
    stock_step = trainer.training_step

    def noting_waits(*arguments):
        waits.append(counted.work.host_waits)
        return stock_step(*arguments)

    trainer.training_step, trainer.args.max_steps = noting_waits, 1
    trainer._clip_grad_norm = lambda _: waits.append(counted.work.host_waits) or 1.0
    with counted:
        trainer.train()
    assert waits[1] == waits[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rehearsed_pass_computes_nothing_twice(compiled):
    model, rows = twins(vocab_size=320)[1], families_of("trees")
    step = Step(SftSettings(**PATHS), model.config, rows, False, None)
    work = rehearse(step._replace(plan=Plan(lean=True, compiled=compiled))).work
    packing, body = Packing(rows), model.model.layers.parameters()
    counts = packing.ids.shape[1], len(packing.places), packing.pairs
    needed = pass_flops(model.config, sum(p.numel() for p in body if p.ndim == 2), *counts)
    assert work.flops == pytest.approx(needed, rel=1e-3)
    assert (work.attention_calls, work.host_waits) == (2, 0)


@pytest.mark.slow
def test_passes_fill_the_card_and_recompute_only_if_a_row_would_not_fit():
    config, row = twins(num_hidden_layers=3)[1].config, Family([0] * 9, [Continuation([0] * 992)])

    def planned(megabytes, **options):
        settings = SftSettings.of(PATHS | {"examples_per_step": 16, "plan_passes": True} | options)
        card = Card((megabytes * 2**20 + CUDA_BYTES) / (1 - HEADROOM) / GIB)
        shape, lengths = Shape.of(config), Lengths(9, [992])
        workload = Workload(settings, Hardware(card=card), shape, 99, lengths, False)
        return settings, plan_passes(workload, config, row)

    assert planned(999)[1] == Plan(16_000, lean=True)
    settings, plan = planned(50)
    step = Step(settings, config, rows_of_size(row, plan.tokens), True, None, plan=plan)
    assert not plan.recompute and 45 < rehearse(step).peak / 2**20 <= 50
    assert planned(9)[1].recompute
    assert planned(999, gradient_checkpointing=True)[1].recompute
    assert planned(999, activation_offloading=True)[1] == Plan(rows=2)
    assert planned(999, plan_passes=False)[1] == Plan(rows=2)
