"""Both sides of a benchmark of inference. A model is loaded once, and each turn starts cold."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from secot.bench.inputs import Exam
from secot.bench.peers.backends import ON_GPU, Backend, Transformers, Vllm
from secot.bench.timing import Outcome, Side
from secot.engines.base import Engine
from secot.engines.settings import EngineSettings, vllm_suits
from secot.engines.transformers_engine import TransformersEngine
from secot.engines.vllm_engine import VllmEngine, vllm_defaults

HAS_VLLM = importlib.util.find_spec("vllm") is not None
_SHARE = {"gpu_memory_utilization": 0.2} if ON_GPU else {}
"""Several engines share one GPU here."""


@cache
def _our_vllm(model: str) -> VllmEngine:
    return VllmEngine(model, EngineSettings(vllm_args=_SHARE))


@cache
def _our_model(model: str) -> Any:
    return TransformersEngine.load(model, EngineSettings()).model


def _cold_engine(model: str) -> Engine:
    if not vllm_suits():
        return TransformersEngine(_our_model(model))
    _our_vllm(model).llm.reset_prefix_cache()
    return _our_vllm(model)


def our_side(exam: Exam, work: Callable[[Exam, Engine], Outcome]) -> Side:
    """On the engine that secot's commands take by default."""
    return lambda: partial(work, exam, _cold_engine(exam.model))


@cache
def _vllm(model: str, ngram: bool) -> Backend:
    vllm_defaults()  # For the environment that it sets.
    return Vllm(model, ngram, **_SHARE)


_transformers = cache(Transformers)


def peer_sides(
    exam: Exam,
    script: Callable[[Exam, Backend], Outcome],
    shares_prompts: bool = True,
    judges: bool = False,
) -> dict[str, Side]:
    """Where requests share their prompts, transformers, which has no prefix cache, is left out.

    So is speculation for a script that judges: under it, vLLM crashes on `logprob_token_ids`.
    All are loaded now, so that vLLM's idle threads weigh on both sides alike.
    """
    backends: dict[str, Backend] = {}
    if HAS_VLLM:
        backends["vLLM"] = _vllm(exam.model, False)
    if HAS_VLLM and not judges:
        backends["vLLM with n-gram speculation"] = _vllm(exam.model, True)
    if not (HAS_VLLM and shares_prompts):
        for rows in (16, 128) if ON_GPU or exam.size > 16 else (16,):
            backends[f"transformers, batches of {rows}"] = _transformers(exam.model, rows)

    def side(backend: Backend) -> Callable[[], Outcome]:
        backend.forget()
        return partial(script, exam, backend)

    return {name: partial(side, backend) for name, backend in backends.items()}
