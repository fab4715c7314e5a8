"""The transformers engine: batched decoding and scoring of any causal model, on any device.

A model that takes packed rows goes through `packed_inference.py`, and every other through
`stock_inference.py`. Neither reads a checkpoint's generation config.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from secot.engines.base import DraftRecord, Engine, Query, Request, Scores
from secot.engines.packed_inference import PackedInference
from secot.engines.settings import EngineSettings
from secot.engines.stock_inference import StockInference
from secot.models.architectures import cache_entries
from secot.models.attention import is_packed, load_model
from secot.models.checkpoints import context_of
from secot.models.devices import has_gpu
from secot.models.onednn import suits_onednn, use_onednn

_CPU_CACHE_BYTES = 2**31


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, model: Any, cache_bytes: int | None = None) -> None:
        """Prompts are remembered, so make a new engine after changing the model's weights."""
        self.model, self.context = model, context_of(model.config)
        if cache_bytes is None:
            on_gpu = model.device.type == "cuda"
            cache_bytes = torch.cuda.mem_get_info()[0] // 5 if on_gpu else _CPU_CACHE_BYTES
        slots = cache_bytes // (cache_entries(model.config) * model.dtype.itemsize)
        self.packs = is_packed(model)
        self._inference = (PackedInference if self.packs else StockInference)(model, slots)

    @classmethod
    def load(cls, model: str, settings: EngineSettings) -> Self:
        on_gpu = has_gpu()
        dtype = "float32" if settings.dtype == "auto" and not on_gpu else settings.dtype
        loaded = load_model(model, dtype, settings.trust_remote_code)
        if not on_gpu and suits_onednn(loaded, loaded.dtype):
            use_onednn(loaded, loaded.dtype)
        return cls(loaded.to("cuda" if on_gpu else "cpu").eval())

    def drafted(self) -> DraftRecord:
        if isinstance(self._inference, PackedInference):
            return replace(self._inference.speculation.record)
        return super().drafted()

    @torch.no_grad()
    def _generate(self, requests: Sequence[Request]) -> list[list[int]]:
        return self._inference.generate(requests)

    @torch.no_grad()
    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        scores = self._inference.score(list(dict.fromkeys(queries)))
        return [scores[query] for query in queries]
