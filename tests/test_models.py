"""Every kind of architecture gives what stock transformers gives for one sequence alone."""

from random import Random

import pytest
import torch
from families import FAMILIES, config_of, save_model, stock_greedy, stock_logprobs, stock_model
from support import (
    ROOT,
    assert_same_weights,
    document,
    execute,
    isolated,
    losses,
    rows,
    run,
    words,
)
from transformers import AutoConfig, AutoTokenizer

from secot.engines.base import Choice, Query, Request
from secot.engines.settings import EngineSettings
from secot.engines.transformers_engine import TransformersEngine
from secot.errors import UserError
from secot.files import write_json
from secot.models.architectures import FUSED_HEAD, PACKED, packs
from secot.models.attention import load_model
from secot.models.batching import batch_of
from secot.models.codec import Codec
from secot.models.embeddings import repair_rows
from secot.models.old_readers import add_old_rope_keys
from secot.models.packing import Continuation, Family

WIDE = 8200
"""Tokens enough for TRL's fused head."""


def tokens(count, seed):
    return tuple(Random(seed).choices(range(4, 300), k=count))


def assert_engine_agrees(folder):
    engine, stock = TransformersEngine.load(folder, EngineSettings()), stock_model(folder)
    prompts = [tokens(length, seed) for seed, length in enumerate((9, 9, 12, 24))]
    budgets = (6, 3, 6, 4)
    requests = [Request(p[:8], p[8:], n, ()) for p, n in zip(prompts, budgets, strict=True)]
    expected = [stock_greedy(stock, p, n) for p, n in zip(prompts, budgets, strict=True)]
    assert engine.generate(requests) == expected

    queries = [Query(prompt, tokens(7, n), t) for n, prompt in enumerate(prompts) for t in (1, 0.7)]
    with torch.no_grad():
        for query, scores in zip(queries, engine.score(queries), strict=True):
            alone = stock_logprobs(stock, *query).tolist()
            assert scores.logprobs == pytest.approx(alone, abs=1e-3)
        alone = [stock_logprobs(stock, prompts[2], [token]).item() for token in (7, 70)]
    assert engine.choose([Choice(prompts[2], (7, 70))]) == [pytest.approx(alone, abs=1e-3)]


def assert_training_agrees(folder, vocabulary):
    from trl.trainer.utils import add_fused_lm_head

    ours, stock = load_model(folder, "float32").train(), stock_model(folder).train()
    add_fused_lm_head(ours, temperature=0.8)
    families = [
        Family(tokens(9, 0), [Continuation(tokens(9, 1)), Continuation(tokens(5, 2), given=2)]),
        Family(tokens(4, 3), [Continuation(tokens(8, 4))]),
    ]
    found, _ = batch_of(families, ours).logprobs(ours, vocabulary, temperature=0.8)
    expected = torch.cat(
        [
            stock_logprobs(stock, family.prompt, branch.ids, 0.8)[branch.given :]
            for family in families
            for branch in family.branches
        ]
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    for logprobs in (found, expected):
        logprobs.mean().backward()
    gradients = [{n: p.grad for n, p in model.named_parameters()} for model in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


QUICK = {
    *("llama", "granite", "cohere", "gemma2", "mistral-window", "mixtral", "lfm2", "mamba"),
    *("recurrent_gemma", "gpt2", "bloom", "phi3-longrope"),
}


@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_text_scores_loss_and_gradients_are_the_stock_models(family, tmp_path, monkeypatch):
    folder = save_model(family, tmp_path, WIDE)
    assert_engine_agrees(folder)
    monkeypatch.setattr("secot.models.packing._LOGITS_AT_ONCE", 0)
    for vocabulary in (WIDE, 0):  # With TRL's head where we take it, and without.
        assert_training_agrees(folder, vocabulary)


def test_every_short_cut_is_among_the_tested_ones():
    assert FAMILIES.keys() >= FUSED_HEAD
    assert {family for family in FAMILIES if packs(config_of(family, 330))} == PACKED
    for change in ({"attention_dropout": 0.1}, {"auto_map": {"AutoModelForCausalLM": "own.Code"}}):
        assert not packs(config_of("llama", 330, **change))


def test_a_sample_does_not_depend_on_its_batch_or_on_the_generation_config(tmp_path):
    folder = save_model("gpt2", tmp_path, n_positions=32)
    plain = TransformersEngine.load(folder, EngineSettings())
    requests = [Request(tokens(4 + 3 * n, n), (), 40, tokens(20, 0), n % 2, n) for n in range(9)]
    alone = [plain.generate([request])[0] for request in requests]
    planted = {"repetition_penalty": 3.0, "num_beams": 2, "eos_token_id": alone[0][0]}
    write_json(tmp_path / "generation_config.json", planted)
    assert TransformersEngine.load(folder, EngineSettings()).generate(requests) == alone
    ends = [len(request.prompt + reply) for request, reply in zip(requests, alone, strict=True)]
    assert min(ends) < max(ends) == 32


@pytest.mark.parametrize("model_type", ["bert", "t5", "vit", "xlnet"])
def test_a_model_that_is_not_causal_is_refused(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not a causal language model"):
        load_model(str(tmp_path), "auto")


def test_rows_that_pad_a_grown_vocabulary_take_no_probability(base, tmp_path):
    model, codec = load_model(save_model("gpt2", tmp_path), "float32"), Codec.load(str(base))
    with torch.no_grad():  # As in the published GPT-2, every logit is far below zero.
        model.lm_head.weight[:, 0], model.transformer.ln_f.bias[0] = 1, -80
    before = stock_logprobs(model, tokens(5, 0), tokens(9, 1))
    repair_rows(model, codec.with_markers(), 330)
    after = stock_logprobs(model, tokens(5, 0), tokens(9, 1))
    torch.testing.assert_close(after, before, atol=0.2, rtol=0)


def with_tokenizer(family, folder, base, vocabulary=330):
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return save_model(family, folder, vocabulary)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("granite", False),
        ("gpt2", True),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                *(("gemma3", False), ("gemma3", True), ("mixtral", True)),
                *(("lfm2", False), ("bloom", False)),
            )
        ),
    ],
)
def test_a_model_is_trained_evaluated_and_probed(family, lora, base, data, tmp_path):
    start, problems = with_tokenizer(family, tmp_path / "base", base), data("cot") / "train.jsonl"
    recipe = {"max_steps": 2, "candidates": 2, "keep_candidates": True, "validation_count": 0}
    recipe |= {"per_device_train_batch_size": 8, "logging_steps": 1, "learning_rate": 0.01}
    recipe |= {"use_peft": lora, "warmup_steps": 0, "router_aux_loss_coef": 0, "bf16": False}
    out = tmp_path / "sft"
    run("sft", model_name_or_path=start, dataset_name=data("cot"), output_dir=out, **recipe)
    model = out / "steps/1"
    codec, stock, table = Codec.load(str(model)), stock_model(model), rows(problems)
    prompts = [codec.prompt_ids(row["prompt"]) for row in table]
    replies = [codec.completion_ids(row["completion"][0]["content"]) for row in table]
    each = [stock_logprobs(stock, *pair) for pair in zip(prompts, replies, strict=True)]
    assert losses(out)[0] != losses(out)[1] == pytest.approx(-torch.cat(each).mean().item(), 1e-3)

    shared = {"model": model, "problems": problems, "count": 1, "max_new_tokens": 40}
    shared |= {"engine": "transformers", "dtype": "float32"}
    [sample] = rows(run("eval", out=tmp_path / "eval", **shared) / "samples.jsonl")
    greedy = stock_greedy(stock, prompts[0], sample["completion_tokens"])
    assert sample["completion"] == codec.decode(greedy)
    shared["max_new_tokens"] = 80
    [probed] = rows(run("probe", rollouts=1, out=tmp_path / "probe", **shared) / "probe.jsonl")
    guidance = codec.encode("".join(text for text, _ in probed["tokens"]))
    nats = -stock_logprobs(stock, prompts[0], guidance).sum().item()
    assert probed["i_eff"] == pytest.approx(nats, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "vocabulary"), [("mixtral", 330), ("qwen3_moe", WIDE), ("gpt2", 330)]
)
def test_grpo_has_each_rows_own_log_probabilities_and_trls_balance_of_experts(
    family, vocabulary, base, data, tmp_path
):
    from test_grpo import QUICK, built
    from trl import GRPOTrainer

    start = with_tokenizer(family, tmp_path / "base", base, vocabulary)
    options = QUICK | {"model_name_or_path": start, "dataset_name": data("cot"), "beta": 0.1}
    options |= {"max_steps": 1, "max_completion_length": 4, "no_signal_steps": 0}
    trainer = built(options, tmp_path / "out", bf16=False)
    ids, mask = torch.tensor([tokens(20, n) for n in range(3)]), torch.ones(3, 20, dtype=torch.long)
    mask[1, :3], mask[2, 15:] = 0, 0
    arguments = trainer.model, ids.to(trainer.args.device), mask.to(trainer.args.device), 10
    experts = {"compute_aux_loss": trainer.aux_loss_enabled}
    logprobs, _, balance = trainer._get_per_token_logps_and_entropies(*arguments, **experts)
    stock = stock_model(trainer.settings.start_folder)
    for row, real, found in zip(ids, mask.bool(), logprobs, strict=True):
        prompt, reply = row[:10][real[:10]].tolist(), row[10:][real[10:]].tolist()
        alone = stock_logprobs(stock, prompt, reply, trainer.temperature)
        torch.testing.assert_close(found[: len(reply)].cpu(), alone, atol=1e-3, rtol=0)
    trls = GRPOTrainer._get_per_token_logps_and_entropies(trainer, *arguments, **experts)[2]
    torch.testing.assert_close(balance, trls)
    assert (trainer.train().training_loss > 0.1) == (family != "gpt2")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), [("gemma2", "fsdp2")])
def test_two_ranks_on_stock_rows_match_one_process(family, config, base, data, tmp_path):
    from test_ranks import COMMON, launch

    start = with_tokenizer(family, tmp_path / "base", base, WIDE)
    options = COMMON | {"model_name_or_path": start, "dataset_name": data("se-cot")}
    alone = run("sft", output_dir=tmp_path / "one", per_device_train_batch_size=4, **options)
    each = words("sft", output_dir=tmp_path / "two", per_device_train_batch_size=2, **options)
    execute(isolated(launch(config, each)))
    assert_same_weights(tmp_path / "two", alone, 1e-4)


def test_the_docs_list_the_packed_families():
    assert (
        ", ".join(f"`{name}`" for name in sorted(PACKED)) in (ROOT / "docs/models.md").read_text()
    )


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "lfm2"])
def test_the_formula_for_a_stock_steps_memory_leans_high(family, tmp_path):
    from secot.planning.shape import Shape
    from secot.training.costs import Hardware, Lengths, Workload
    from secot.training.rehearsal import LiveTensors
    from secot.training.sft_settings import SftSettings
    from secot.training.stock_memory import stock_step

    folder = save_model(family, tmp_path, 1000, hidden_size=128, intermediate_size=256)
    model, row = load_model(folder, "float32"), Family([5] * 100, [Continuation([6] * 200)] * 2)
    for recompute in (False, True):
        if recompute:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        memory = LiveTensors()
        with memory.counting():
            with torch.autocast("cpu", torch.bfloat16):
                loss = batch_of([row], model).logprobs(model.train(), 1000)[0].sum()
            loss.backward()
        model.zero_grad()
        options = {"model_name_or_path": folder, "dataset_name": "d", "output_dir": "o"}
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
        settings = SftSettings(gradient_checkpointing=recompute, **options)
        workload = Workload(settings, Hardware(), Shape.of(model.config), 8, Lengths(1, [1]), False)
        assert 1 < stock_step(workload, model.config, row)[1] / memory.peak < 2.6


LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 16}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
ROPES = {
    "qwen2": {"rope_type": "default", "rope_theta": 1e6},
    "llama": LLAMA_3,
    "gpt_neox": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "gemma3_text": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e5},
    },
}


@pytest.mark.parametrize("family", ROPES)
def test_the_old_rope_keys_alone_say_what_the_new_one_does(family, tmp_path):
    """transformers 5 reads a config without `rope_parameters` as transformers 4 does."""
    config_of(family, 330, rope_parameters=ROPES[family]).save_pretrained(tmp_path)
    expected = AutoConfig.from_pretrained(tmp_path).rope_parameters
    add_old_rope_keys(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == expected
    config = document(tmp_path / "config.json")
    del config["rope_parameters"]
    write_json(tmp_path / "config.json", config)
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == expected


def test_an_export_has_the_old_rope_keys(trained):
    config = document(trained("cot") / "config.json")
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
