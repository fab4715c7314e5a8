"""What an engine does: it generates tokens and it scores them, on ids, in batches."""

import importlib.util
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from secot.errors import UserError, require
from secot.models.codec import Ids
from secot.models.devices import has_gpu
from secot.settings import Settings


class Request(NamedTuple):
    prompt: Ids
    """The part that other requests are likely to share."""
    prefill: Ids
    """The start of the reply, written for the model."""
    max_tokens: int
    stop: Ids
    temperature: float = 0
    seed: int = 0


class Query(NamedTuple):
    prompt: Ids
    continuation: Ids
    temperature: float = 1


class Choice(NamedTuple):
    """How likely each of a few tokens is to come next. One request answers for all of them."""

    prompt: Ids
    tokens: Ids


class Scores(NamedTuple):
    logprobs: Sequence[float]
    """Of each token of the continuation."""
    best: Sequence[int]
    """The token that greedy decoding would take in its place."""


class Engine(ABC):
    name: str
    context: int
    """The most tokens that a prompt and its reply may have together."""

    def generate(self, requests: Sequence[Request]) -> list[Ids]:
        """Each reply ends in a stop token, unless its budget or the context cut it off."""
        for request in requests:
            self._must_fit(len(request.prompt) + 1)
        fitted = [
            r._replace(max_tokens=min(r.max_tokens, self.context - len(r.prompt) - len(r.prefill)))
            for r in requests
        ]
        asked = [request for request in fitted if request.max_tokens > 0]
        replies = iter(self._generate(asked) if asked else [])
        return [tuple(next(replies)) if request.max_tokens > 0 else () for request in fitted]

    def score(self, queries: Sequence[Query]) -> list[Scores]:
        for query in queries:
            self._must_fit(len(query.prompt) + len(query.continuation) + 1)
        asked = [query for query in queries if query.continuation]
        scores = iter(self._score(asked) if asked else [])
        return [next(scores) if query.continuation else Scores([], []) for query in queries]

    def choose(self, choices: Sequence[Choice]) -> list[Sequence[float]]:
        """The log-probability of each token of each choice, at temperature 1."""
        for choice in choices:
            self._must_fit(len(choice.prompt) + 2)
        return self._choose(choices) if choices else []

    def _choose(self, choices: Sequence[Choice]) -> list[Sequence[float]]:
        """For engines whose scoring computes a shared prompt once."""
        scores = iter(self._score([Query(c.prompt, (t,)) for c in choices for t in c.tokens]))
        return [[next(scores).logprobs[0] for _ in choice.tokens] for choice in choices]

    def clock(self) -> float:
        """In seconds. The cost of a sample is read from it."""
        return time.perf_counter()

    def _must_fit(self, tokens: int) -> None:
        if tokens > self.context:
            raise UserError(
                f"an input needs {tokens:,} tokens, but the model's context holds {self.context:,}"
            )

    @abstractmethod
    def _generate(self, requests: Sequence[Request]) -> Sequence[Sequence[int]]: ...

    @abstractmethod
    def _score(self, queries: Sequence[Query]) -> Sequence[Scores]: ...

    def close(self) -> None:  # noqa: B027
        """Free what the engine holds outside this process."""


class EngineSettings(Settings):
    engine: Literal["auto", "vllm", "server", "transformers"] = "auto"
    """auto: the server if one is given, vLLM on a GPU where it is installed, else transformers."""
    server: str | None = None
    """An OpenAI-compatible server that serves the model, such as http://127.0.0.1:8000."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto: float32 on a CPU, and the checkpoint's own type on a GPU."""
    vllm_args: dict[str, Any] = Field(default={})
    """Arguments for vLLM's LLM, as in --vllm_args.tensor_parallel_size 2."""
    shards: int = Field(default=1, ge=1, le=1024)
    """Engines to run side by side, each in a process and on a GPU of its own."""
    shard_launcher: str | None = None
    """A command that starts each shard elsewhere, such as 'srun -N1 -n1 --gpus 1 --exact'."""
    shard_start_seconds: float = Field(default=120, gt=0)
    """How long to wait for each shard's process to start. Loading the model is not limited."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""

    speed_knobs: ClassVar[frozenset[str]] = frozenset(
        {"server", "shards", "shard_launcher", "shard_start_seconds"}
    )

    @model_validator(mode="after")
    def _server_agrees(self) -> Self:
        if self.engine != "auto" and (self.engine == "server") != bool(self.server):
            raise ValueError("engine server and a server URL go together")
        if self.server and (self.shards > 1 or self.shard_launcher):
            raise ValueError("shards start engines of their own, so they cannot go with a server")
        return self


def vllm_suits() -> bool:
    """Whether vLLM is the default here."""
    return has_gpu() and importlib.util.find_spec("vllm") is not None


@contextmanager
def open_engine(model: str, settings: EngineSettings) -> Iterator[Engine]:
    with closing(_start(model, settings)) as engine:
        yield engine


def _start(model: str, settings: EngineSettings) -> Engine:
    if settings.server:
        from secot.models.server_engine import ServerEngine

        return ServerEngine(settings.server, model)
    if settings.shards > 1 or settings.shard_launcher:
        from secot.models.shards import ShardedEngine

        return ShardedEngine(model, settings)
    if settings.engine == "vllm" or (settings.engine == "auto" and vllm_suits()):
        require("vllm", "vllm")
        from secot.models.vllm_engine import VllmEngine

        return VllmEngine(model, settings)
    from secot.models.transformers_engine import TransformersEngine

    return TransformersEngine.load(model, settings)
