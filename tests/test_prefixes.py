"""The transformers engine's short cuts give what stock transformers gives, for less work."""

from random import Random

import numpy as np
import pytest
import torch
from test_drafts import counted
from transformers import AutoConfig, AutoModelForCausalLM

from secot.engines.base import Query, Request
from secot.engines.settings import EngineSettings
from secot.engines.tiles import Tiles
from secot.engines.tokens import choose_tokens
from secot.engines.transformers_engine import TransformersEngine
from secot.models.attention import load_model
from secot.models.lean import MODEL_TYPES
from secot.models.onednn import OneDnnLinear, suits_onednn, use_onednn, with_own_modules

RANDOM = Random(0)
RULES, WORLD, OTHER_WORLD, STEPS = (tuple(RANDOM.choices(range(99), k=n)) for n in (50, 9, 7, 45))
needs_onednn = pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="oneDNN serves x86 processors",
)


def saved(out, model_type):
    """Wide enough for oneDNN, with biases and gains, and with heads that share their keys."""
    shape = {"hidden_size": 320, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    others = {"sliding_window": None, "mlp_bias": True, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **shape, **heads, **others)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.normal_()
    model.save_pretrained(out)
    return str(out)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), "qwen2")


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "granite"])
def test_long_prompts_and_uneven_drafts_give_each_familys_own_results(tmp_path, model_type):
    model = saved(tmp_path, model_type)
    ours = TransformersEngine.load(model, EngineSettings())
    stock = TransformersEngine(AutoModelForCausalLM.from_pretrained(model))
    long = tuple(Random(1).choices(range(99), k=500))
    queries = [Query(long, STEPS[n:]) for n in range(3)]
    for found, expected in zip(ours.score(queries), stock.score(queries), strict=True):
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    requests = [Request(long[:n], (), 14, ()) for n in (400, 9, 30, 31, 32, 33)]
    replies = stock.generate(requests)
    drafts = [replies[0], (), replies[2][:1], (), STEPS, replies[5]]
    drafted = [r._replace(draft=draft) for r, draft in zip(requests, drafts, strict=True)]
    assert ours.generate(drafted) == replies


@needs_onednn
def test_a_copy_for_rollouts_computes_in_bfloat16_and_leaves_the_model_as_it_is(folder):
    model, queries = load_model(folder, "float32"), [Query(RULES, STEPS)]
    if not suits_onednn(model, torch.bfloat16):
        pytest.skip("oneDNN has no bfloat16 on this processor")
    before = [type(module) for module in model.modules()]
    with torch.autocast("cpu", torch.bfloat16):
        copy = use_onednn(with_own_modules(model), torch.bfloat16)
        [found] = TransformersEngine(copy).score(queries)
    assert [type(module) for module in model.modules()] == before
    [expected] = TransformersEngine(model).score(queries)
    assert found.logprobs != expected.logprobs
    assert found.logprobs == pytest.approx(expected.logprobs, abs=0.3)


def test_large_scores_are_not_rounded_to_bfloat16():
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (torch.randn(1, 1, n, 64, generator=generator) for n in (64, 900, 900))
    narrow = [(query + 4).bfloat16(), (keys + 4).bfloat16(), values.bfloat16()]
    found, exact = (
        Tiles(836, [64], inputs[0], 1).attend(*inputs, None).float()
        for inputs in (narrow, [tensor.float() for tensor in narrow])
    )
    assert (found - exact).norm() < 0.02 * exact.norm()


def test_a_draw_falls_on_the_token_whose_share_it_is_in():
    logits = torch.randn(3, 700, generator=torch.Generator().manual_seed(0)) * 3
    logits[:, :5] = logits[:, 250:520] = logits[:, -3:] = -torch.inf
    draws = np.random.default_rng(0).random((3, 200))
    draws[:, :2] = 0, 1 - 2**-53
    chosen = choose_tokens(logits, np.full(3, 0.7), draws)
    chances = (logits.double() / 0.7).softmax(-1)
    ends, own = chances.cumsum(-1).gather(1, chosen).numpy(), chances.gather(1, chosen).numpy()
    assert ((own > 0) & (ends - own - 1e-6 <= draws) & (draws <= ends + 1e-6)).all()
    assert choose_tokens(logits * torch.nan, np.ones(3), draws).max() < 700


@pytest.mark.parametrize("cache_bytes", [None, 2**19])
def test_prompts_that_begin_alike_have_their_own_replies_and_scores(folder, cache_bytes):
    ours = TransformersEngine(TransformersEngine.load(folder, EngineSettings()).model, cache_bytes)
    stock = TransformersEngine(AutoModelForCausalLM.from_pretrained(folder))
    first = [RULES + WORLD, RULES + OTHER_WORLD, WORLD, RULES + WORLD + STEPS[:5], (3,)]
    later = [RULES[:40], RULES + WORLD + STEPS, RULES + WORLD + STEPS[:40] + WORLD, RULES + WORLD]
    for prompts in (first, later):
        queries = [Query(p, STEPS[n:], 0.7) for p in prompts for n in (0, 1, 2, 3, 44)]
        for found, expected in zip(ours.score(queries), stock.score(queries), strict=True):
            assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
            assert found.best == expected.best
        requests = [Request(p, prefill, 4, ()) for p in prompts for prefill in ((), STEPS)]
        assert ours.generate(requests) == stock.generate(requests)


def test_what_prompts_share_is_computed_once(folder):
    engine = TransformersEngine.load(folder, EngineSettings())
    with counted(engine) as seen:
        engine.generate([Request(RULES + world, (), 1, ()) for world in (WORLD, OTHER_WORLD)])
    assert seen["tokens"] == len(RULES + WORLD + OTHER_WORLD)
    with counted(engine) as seen:
        engine.score([Query(RULES + WORLD + STEPS, (1, 2))])
    assert seen["tokens"] == len(STEPS) + 2


@needs_onednn
def test_a_wide_model_runs_on_onednn_and_a_tiny_one_does_not(folder, base):
    for model, expected in ((folder, True), (str(base), False)):
        head = TransformersEngine.load(model, EngineSettings()).model.get_output_embeddings()
        assert isinstance(head, OneDnnLinear) == expected
