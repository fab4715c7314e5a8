"""The transformers engine's short cuts give what stock transformers gives, for less work."""

from random import Random

import pytest
import torch
from test_drafts import counted
from transformers import AutoConfig, AutoModelForCausalLM

from secot.engines.base import Query, Request
from secot.engines.settings import EngineSettings
from secot.engines.transformers_engine import TransformersEngine
from secot.models.onednn import OneDnnLinear

RANDOM = Random(0)
RULES, WORLD, OTHER_WORLD, STEPS = (tuple(RANDOM.choices(range(99), k=n)) for n in (50, 9, 7, 45))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Wide enough for oneDNN, with biases, and with heads that share their keys."""
    shape = {"hidden_size": 320, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen2", **shape, **heads))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    model.save_pretrained(out := tmp_path_factory.mktemp("model"))
    return str(out)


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


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="oneDNN serves x86 processors",
)
def test_a_wide_model_runs_on_onednn_and_a_tiny_one_does_not(folder, base):
    for model, expected in ((folder, True), (str(base), False)):
        head = TransformersEngine.load(model, EngineSettings()).model.get_output_embeddings()
        assert isinstance(head, OneDnnLinear) == expected
