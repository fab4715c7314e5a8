"""The in-process vLLM engine."""

import gc
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from secot.engines.base import Choice, Request
from secot.engines.settings import EngineSettings
from secot.engines.vllm_protocol import (
    Job,
    Places,
    VllmLike,
    next_token_options,
    sampling_options,
)
from secot.engines.watching import Watch
from secot.errors import UserError, one_line
from secot.models.checkpoints import adapter_base
from secot.models.codec import Codec
from secot.models.devices import has_gpu


def vllm_defaults() -> dict[str, Any]:
    """Arguments for every `LLM` that we start. Call this before importing vLLM."""
    # Without an address, vLLM opens a socket towards the internet to learn its own.
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    # We have asked torch for its GPUs, after which a forked worker could not start CUDA.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    arguments = {"generation_config": "vllm", "logprobs_mode": "processed_logprobs"}
    if has_gpu():
        return arguments
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    return {**arguments, "dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**31}


def _free_share() -> float:
    """vLLM will not start with less than it asks for, and a trainer may still hold some."""
    import torch

    free, total = torch.cuda.mem_get_info()
    return round(min(0.9, free / total - 0.04), 2)


def shut_down(llm: Any) -> None:
    """An engine that is collected late takes the process group of the next one along."""
    llm.llm_engine.engine_core.shutdown()


def _save_merged(adapter: str, settings: EngineSettings, dtype: str, folder: str) -> None:
    """vLLM's own LoRA takes neither trained embeddings nor DoRA, so it gets a whole model."""
    from secot.models.attention import load_model

    load_model(adapter, dtype, settings.trust_remote_code).save_pretrained(folder)
    Codec.load(adapter, settings.trust_remote_code).tokenizer.save_pretrained(folder)


class _Relay(tqdm):  # type: ignore[type-arg]
    """vLLM tells a tqdm bar of each finished request. This one draws nothing, and passes it on."""

    def __init__(self, watch: Watch, iterable: Any = None, **options: Any) -> None:
        options |= {"file": io.StringIO(), "disable": False, "delay": 1e9}
        super().__init__(iterable, **options)
        self.watch = watch if iterable is None else None

    def update(self, n: float | None = 1) -> None:
        super().update(n or 0)
        if self.watch and self.watch.is_due:
            self.watch.tell(int(self.n))


class VllmEngine(VllmLike):
    name = "vllm"

    def __init__(self, model: str, settings: EngineSettings) -> None:
        # Scoring holds the logits of a whole chunk of prompt tokens, so chunks stay small.
        # On a CPU, vLLM crashes when it cuts the prompt of a seeded request into chunks.
        chunks = (
            {"max_num_batched_tokens": 2048} if has_gpu() else {"enable_chunked_prefill": False}
        )
        arguments = chunks | vllm_defaults()
        if has_gpu() and "tensor_parallel_size" not in settings.vllm_args:
            arguments["gpu_memory_utilization"] = _free_share()
        if settings.dtype != "auto":
            arguments["dtype"] = settings.dtype
        from vllm import LLM

        with ExitStack() as stack:
            source = model
            if adapter_base(model):
                source = stack.enter_context(TemporaryDirectory(prefix="secot-merged-"))
                _save_merged(model, settings, str(arguments.get("dtype", "auto")), source)
            try:
                self.llm = LLM(
                    source,
                    trust_remote_code=settings.trust_remote_code,
                    **arguments | settings.vllm_args,
                )
            except (OSError, ValueError, TypeError) as error:
                raise UserError(f"vLLM cannot load {model}: {one_line(error)}") from None
        self.context = self.llm.llm_engine.model_config.max_model_len

    def close(self) -> None:
        shut_down(self.llm)
        del self.llm
        gc.collect()

    def _run(self, jobs: Sequence[Job]) -> list[Any]:
        from vllm import SamplingParams

        with Watch(len(jobs)) as watch:
            return self.llm.generate(
                [{"prompt_token_ids": list(ids)} for ids, _ in jobs],
                [
                    SamplingParams(detokenize=False, ignore_eos=True, **options)
                    for _, options in jobs
                ],
                use_tqdm=partial(_Relay, watch),
            )

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        jobs = [(r.prompt + r.prefill, sampling_options(r)) for r in requests]
        return [result.outputs[0].token_ids for result in self._run(jobs)]

    def _prompt_logprobs(self, jobs: Sequence[Job], starts: Sequence[int]) -> Iterator[Places]:
        for result, start in zip(self._run(jobs), starts, strict=True):
            yield [
                {token: entry.logprob for token, entry in place.items()}
                for place in result.prompt_logprobs[start:]
            ]

    def _next_logprobs(self, asked: Sequence[tuple[Choice, float]]) -> list[Sequence[float]]:
        results = self._run([(choice.prompt, next_token_options(choice, t)) for choice, t in asked])
        return [
            [result.outputs[0].logprobs[0][token].logprob for token in choice.tokens]
            for (choice, _), result in zip(asked, results, strict=True)
        ]
