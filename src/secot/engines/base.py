"""What an engine does: it generates tokens and it scores them, on ids, in batches."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from secot.errors import UserError
from secot.models.codec import Ids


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
