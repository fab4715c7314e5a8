"""The one function that opens an engine. Each is imported only when it is chosen."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from secot.engines.base import Engine
from secot.engines.settings import EngineSettings, vllm_suits
from secot.errors import require


@contextmanager
def open_engine(model: str, settings: EngineSettings) -> Iterator[Engine]:
    with closing(_start(model, settings)) as engine:
        yield engine


def _start(model: str, settings: EngineSettings) -> Engine:
    if settings.server:
        from secot.engines.server_engine import ServerEngine

        return ServerEngine(settings.server, model)
    if settings.shards > 1 or settings.shard_launcher:
        from secot.engines.shards import ShardedEngine

        return ShardedEngine(model, settings)
    if settings.engine == "vllm" or (settings.engine == "auto" and vllm_suits()):
        require("vllm", "vllm")
        from secot.engines.vllm_engine import VllmEngine

        return VllmEngine(model, settings)
    from secot.engines.transformers_engine import TransformersEngine

    return TransformersEngine.load(model, settings)
