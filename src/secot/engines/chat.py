"""Any `/v1/chat/completions` endpoint. It takes messages and gives text, so it needs no tokenizer.

It is no `Engine`: it cannot score tokens or go on from the start of a reply. Every answer is
written to disk as it arrives, so a resumed run pays for none twice.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from secot.engines.endpoint import Endpoint, Refused
from secot.errors import UserError
from secot.files import Journal, Row
from secot.progress import progress
from secot.stopping import stop_if_requested
from secot.tasks.base import Message
from secot.traces.format import END_THINK, THINK
from secot.traces.messages import message_text

_PAUSES = (1, 2, 4, 8, 16, 32)
_VLLM_NEUTRAL = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
"""vLLM would take these from the checkpoint's generation config. Other servers refuse them."""


class Question(NamedTuple):
    id: str
    messages: Sequence[Message]
    temperature: float
    max_tokens: int | None
    seed: int


class Reply(NamedTuple):
    text: str
    cut_off: bool
    prompt_tokens: int | None
    completion_tokens: int | None
    seconds: float


class ChatClient:
    def __init__(
        self, url: str, model: str, concurrency: int, timeout_seconds: float, changes: Row
    ) -> None:
        """`changes` go into every request, where None leaves a key out."""
        self.endpoint = Endpoint(url, concurrency, timeout_seconds, _PAUSES)
        self.model, self.concurrency, self.changes = model, concurrency, changes
        listing = self._listing()
        self.is_vllm = listing.get("owned_by") == "vllm"
        self.context: int | None = listing.get("max_model_len")

    def _listing(self) -> Row:
        """What the server says of the model. Many say nothing."""
        response = self.endpoint.send(f"{self.endpoint.url}/models", None)
        try:
            return next(each for each in response.json()["data"] if each["id"] == self.model)
        except (ValueError, KeyError, TypeError, StopIteration):
            return {}

    def with_steps_kept(
        self, examples: Sequence[Message], question: Sequence[Message]
    ) -> list[Message]:
        """Some templates drop what earlier turns hold between think tags, and with it the steps.

        vLLM can show what its template does. For any other server, the tags are left out.
        """
        untagged = [
            turn | {"content": turn["content"].removeprefix(THINK).replace(END_THINK, "\n")}
            for turn in examples
        ]
        if untagged == list(examples) or not self.is_vllm:
            return untagged
        with_tags, without = (self._tokens([*turns, *question]) for turns in (examples, untagged))
        return list(examples) if with_tags > without else untagged

    def _tokens(self, messages: Sequence[Message]) -> int:
        url = self.endpoint.url.removesuffix("/v1") + "/tokenize"
        response = self.endpoint.send(url, {"model": self.model, "messages": messages})
        return int(response.json()["count"]) if response.is_success else 0

    def ask_all(
        self, questions: Sequence[Question], journal_file: Path, go_on: bool
    ) -> list[Reply]:
        """With `go_on`, a request that the server refuses counts as a reply that was cut off."""
        journal, writing = Journal(journal_file), threading.Lock()

        def ask_and_save(number: int) -> None:
            try:
                reply = self._ask(questions[number])
            except Refused as error:
                if not go_on:
                    advice = "if only a few are refused, --refused count scores them as cut off"
                    raise UserError(f"{questions[number].id}: {error}; {advice}") from None
                reply = Reply("", True, 0, 0, 0)
            with writing:
                journal.extend([{"number": number, "reply": reply}])

        missing = sorted(set(range(len(questions))) - {row["number"] for row in journal.rows})
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            with progress("eval", len(questions), len(journal.rows), " answers") as bar:
                for finished in as_completed([pool.submit(ask_and_save, n) for n in missing]):
                    finished.result()
                    bar.update()
                    if len(journal.rows) < len(questions):
                        stop_if_requested("the answers so far")
        finally:
            self.endpoint.given_up.set()
            pool.shutdown(cancel_futures=True)  # Requests under way are paid for, so they are kept.
        replies = {row["number"]: Reply(*row["reply"]) for row in journal.rows}
        return [replies[number] for number in range(len(questions))]

    def _ask(self, question: Question) -> Reply:
        began = time.perf_counter()
        answer = self.endpoint.answer("chat/completions", "choices", self._body(question))
        choice, usage = answer["choices"][0], answer.get("usage") or {}
        message, ending = choice.get("message"), choice.get("finish_reason")
        if not isinstance(message, dict) or ending in ("error", "abort"):
            shown = self.endpoint.without_key(str(choice))
            raise UserError(f"{self.endpoint.url} gave no whole answer: {shown:.300}")
        return Reply(
            self.endpoint.without_key(message_text(message) or ""),
            cut_off=ending in ("length", "content_filter"),
            prompt_tokens=usage.get("prompt_tokens"),
            completion_tokens=usage.get("completion_tokens"),
            seconds=time.perf_counter() - began,
        )

    def _body(self, question: Question) -> Row:
        body: dict[str, Any] = {
            "model": self.model,
            "messages": list(question.messages),
            "temperature": question.temperature,
            "top_p": 1,
            "max_tokens": question.max_tokens,
            "seed": question.seed % 2**31 if question.temperature else None,
            **(_VLLM_NEUTRAL if self.is_vllm else {}),
        }
        return {key: value for key, value in (body | self.changes).items() if value is not None}

    def close(self) -> None:
        self.endpoint.close()
