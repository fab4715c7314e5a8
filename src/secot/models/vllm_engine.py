"""The in-process vLLM engine."""

import gc
import os
from collections.abc import Sequence
from typing import Any

import torch

from secot.errors import UserError, one_line
from secot.models.engine import EngineSettings, Query, Request, Scores
from secot.models.vllm_protocol import (
    VllmLike,
    next_token_options,
    read_scores,
    sampling_options,
)


def vllm_defaults() -> dict[str, Any]:
    """Arguments for every `LLM` that we start. Call this before importing vLLM."""
    # Without an address, vLLM opens a socket towards the internet to learn its own.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    arguments = {"generation_config": "vllm", "logprobs_mode": "processed_logprobs"}
    if torch.cuda.is_available():
        return arguments
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return {**arguments, "dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**31}


class VllmEngine(VllmLike):
    name = "vllm"

    def __init__(self, model: str, settings: EngineSettings) -> None:
        # Scoring holds the logits of a whole chunk of prompt tokens, so chunks stay small.
        # On a CPU, vLLM crashes when it cuts the prompt of a seeded request into chunks.
        chunks = (
            {"max_num_batched_tokens": 2048}
            if torch.cuda.is_available()
            else {"enable_chunked_prefill": False}
        )
        arguments = chunks | vllm_defaults()
        if settings.dtype != "auto":
            arguments["dtype"] = settings.dtype
        from vllm import LLM

        try:
            self.llm = LLM(
                model,
                trust_remote_code=settings.trust_remote_code,
                **arguments | settings.vllm_args,
            )
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"vLLM cannot load {model}: {one_line(error)}") from None
        self.context = self.llm.llm_engine.model_config.max_model_len

    def close(self) -> None:
        """An engine that is collected late takes the process group of the next one along."""
        self.llm.llm_engine.engine_core.shutdown()
        del self.llm
        gc.collect()

    def _run(self, jobs: Sequence[tuple[Sequence[int], dict[str, Any]]]) -> list[Any]:
        from vllm import SamplingParams

        return self.llm.generate(
            [{"prompt_token_ids": list(ids)} for ids, _ in jobs],
            [SamplingParams(detokenize=False, ignore_eos=True, **options) for _, options in jobs],
            use_tqdm=False,
        )

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        jobs = [(r.prompt + r.prefill, sampling_options(r)) for r in requests]
        return [result.outputs[0].token_ids for result in self._run(jobs)]

    def _score_plain(self, queries: Sequence[Query]) -> list[Scores]:
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}
        results = self._run([(q.prompt + q.continuation, options) for q in queries])
        return [
            read_scores(
                query,
                [
                    {token: entry.logprob for token, entry in place.items()}
                    for place in result.prompt_logprobs[len(query.prompt) :]
                ],
            )
            for query, result in zip(queries, results, strict=True)
        ]

    def _next_logprobs(self, queries: Sequence[Query]) -> list[float]:
        results = self._run([(query.prompt, next_token_options(query)) for query in queries])
        return [
            result.outputs[0].logprobs[0][query.continuation[0]].logprob
            for query, result in zip(queries, results, strict=True)
        ]
