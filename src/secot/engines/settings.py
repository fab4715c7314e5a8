"""Which engine answers, and with what resources."""

import importlib.util
import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.models.devices import has_gpu
from secot.settings import Settings

NEEDS_TOKENS = (
    "this needs log-probabilities and replies that go on from given tokens, which a chat endpoint "
    "does not give; use the engine vllm, server or transformers"
)


class EngineSettings(Settings):
    engine: Literal["auto", "vllm", "server", "chat", "transformers"] = "auto"
    """auto: the server if one is given, vLLM on a GPU where it is installed, else transformers.
    chat evaluates any chat endpoint."""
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

    speed_settings: ClassVar[frozenset[str]] = frozenset(
        {"server", "shards", "shard_launcher", "shard_start_seconds"}
    )
    takes_chat: ClassVar[bool] = False

    @model_validator(mode="after")
    def _server_agrees(self) -> Self:
        if self.engine != "auto" and (self.engine in ("server", "chat")) != bool(self.server):
            raise ValueError("a server URL and the engine server or chat go together")
        if self.engine == "chat" and not self.takes_chat:
            raise ValueError(NEEDS_TOKENS)
        if self.server and not re.fullmatch(r"https?://[^\s@?#]+", self.server):
            raise ValueError(
                "server must be a URL such as http://127.0.0.1:8000, with no user, key or query; "
                "a key is read from SECOT_API_KEY"
            )
        if self.server and (self.shards > 1 or self.shard_launcher):
            raise ValueError("shards start engines of their own, so they cannot go with a server")
        return self

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.shards == 1 and not self.shard_launcher:
            unused["shard_start_seconds"] = "without shards"
        if self.server:
            unused |= dict.fromkeys(("dtype", "vllm_args"), "on a server that is already running")
        elif self.engine == "transformers":
            unused["vllm_args"] = "on the transformers engine"
        return unused


def vllm_suits() -> bool:
    """Whether vLLM is the default here."""
    return has_gpu() and importlib.util.find_spec("vllm") is not None
