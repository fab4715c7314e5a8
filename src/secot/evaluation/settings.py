"""The settings of `secot eval`."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from secot.decoding.thoughts import ThoughtSettings
from secot.engines.settings import NEEDS_TOKENS
from secot.errors import UserError
from secot.evaluation.room import Limits
from secot.evaluation.setup import SetupSettings
from secot.traces.format import TraceFormat

_METRICS = {
    "single": "success of one answer",
    "pass@k": "success of the first of {samples} samples",
    "self-consistency": "success of the majority of {samples} samples",
    "tot": "success of the one best path",
}
_OURS_IN_A_REQUEST = ("model", "messages", "temperature", "max_tokens", "seed", "n", "stream")


class EvalSettings(SetupSettings):
    """Evaluate a model."""

    method: Literal["single", "self-consistency", "pass@k", "tot"] = "single"
    """One answer, the majority of several, whether any of k is right, or Tree of Thoughts."""
    samples: int = Field(default=8, ge=1, le=4096)
    """Per problem, for self-consistency and pass@k."""
    temperature: float | None = Field(default=None, ge=0, le=100)
    """By default a single answer is greedy, and the other methods sample at 0.8."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """The budget of one answer (default: 16,384; 200,000 over all blocks in tree mode; and the
    server's own with the chat engine)."""
    budget_ratio: float | None = Field(default=None, ge=1)
    """Also cut a reply off at this multiple of the solver's trace, so that a loop costs little."""
    block_tokens: int = Field(default=1024, ge=1)
    """The budget of one expansion, in tree mode."""
    tot: ThoughtSettings = ThoughtSettings()
    """Settings of Tree of Thoughts, as in --tot.breadth 3."""
    draft: bool = True
    """Speed greedy decoding up by checking the solver's trace. The text stays the model's own."""
    chunk: int = Field(default=512, ge=1)
    """Problems between saves."""
    concurrency: int = Field(default=8, ge=1, le=1024)
    """With the chat engine, the most requests at once."""
    timeout_seconds: float = Field(default=1800, gt=0)
    """With the chat engine, how long to wait for one reply."""
    refused: Literal["stop", "count"] = "stop"
    """With the chat engine, whether a prompt that the server refuses counts as cut off."""
    chat_args: dict[str, Any] = Field(default={})
    """More keys for each chat request, as in --chat_args.reasoning_effort low. null removes one."""

    free_on_resume = SetupSettings.free_on_resume | {
        "draft",
        "refused",
        "chunk",
        "concurrency",
        "timeout_seconds",
    }
    takes_chat = True

    @property
    def sampling_temperature(self) -> float:
        default = 0 if self.method == "single" else 0.8
        return default if self.temperature is None else self.temperature

    @property
    def chat_budget(self) -> int | None:
        """Some providers take the budget only under this other name."""
        return self.max_new_tokens or self.chat_args.get("max_completion_tokens")

    def budget(self, tree_mode: bool) -> int:
        return self.chat_budget or (200_000 if tree_mode else 16_384)

    def limits(self, context: int, tree_mode: bool) -> Limits:
        return Limits(context, self.budget(tree_mode), self.block_tokens, self.budget_ratio)

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.method != "single" and not self.sampling_temperature:
            raise ValueError(f"{self.method} needs a temperature above 0")
        return self

    @model_validator(mode="after")
    def _suits_chat(self) -> Self:
        if self.engine != "chat":
            return self
        if self.method == "tot":
            raise ValueError(f"method tot: {NEEDS_TOKENS}")
        if self.budget_ratio:
            raise ValueError("budget_ratio counts the solver's tokens, and chat has no tokenizer")
        for key, value in self.chat_args.items():
            if key in _OURS_IN_A_REQUEST and (
                value is not None or key in ("model", "messages", "max_tokens")
            ):
                raise ValueError(f"chat_args.{key} cannot be given: eval's own settings decide it")
        return self

    @property
    def is_random(self) -> bool:
        """Whether the seed matters: for sampling, or for the choice of worked examples."""
        return bool(self.sampling_temperature or self.shots or self.chat_args)

    @property
    def answers_each(self) -> int:
        return self.samples if self.method in ("self-consistency", "pass@k") else 1

    @property
    def metric(self) -> str:
        metric = _METRICS[self.method].format(samples=self.samples)
        if self.budget_ratio:
            metric += f", at most {self.budget_ratio:g} times as long as the solver's"
        return metric

    def refuse_unsuited(self, learned: TraceFormat | None, steps: TraceFormat, shots: int) -> None:
        """For a model that has `learned` a format, and is to write the format `steps`."""
        trace, searches = learned.trace if learned else None, self.method == "tot"
        if steps.tree_mode and (trace != "se-cot-tree" or self.sampling_temperature or shots):
            raise UserError(
                "tree mode decodes greedily, without shots, from a se-cot-tree checkpoint"
            )
        if searches and (steps.trace != "cot" or trace not in (None, "cot")):
            raise UserError("tot proposes steps in the cot format; use a cot or a pretrained model")
        if self.budget_ratio and (steps.tree_mode or searches):
            raise UserError("budget_ratio applies to whole replies, and not to tree mode or tot")
        if not steps.tree_mode:
            self.refuse_given("block_tokens", "outside tree mode")

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.method in ("single", "tot"):
            unused["samples"] = f"with method {self.method}"
        if self.method != "tot":
            unused["tot"] = "without method tot"
        if self.engine != "chat":
            chat_only = ("concurrency", "timeout_seconds", "refused", "chat_args")
            unused |= dict.fromkeys(chat_only, "without the engine chat")
        return unused
