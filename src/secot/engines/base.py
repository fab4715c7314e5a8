"""What an engine does: it generates tokens and it scores them, on ids, in batches."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from secot.engines.batches import PASS_TOKENS, batches
from secot.errors import UserError
from secot.models.codec import Ids

MOST_EXTRA = 0.1
"""The share of tokens that wrong drafts may add to those that go through the model."""


class Request(NamedTuple):
    prompt: Ids
    """The part that other requests are likely to share."""
    prefill: Ids
    """The start of the reply, written for the model."""
    max_tokens: int
    stop: Ids
    temperature: float = 0
    seed: int = 0
    draft: Ids = ()
    """A guess at the reply, its prefill included. It may save time, and changes no token."""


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


@dataclass
class DraftRecord:
    """Tokens that went through the model to check drafts, and those that replies gained by it."""

    checked: int = 0
    accepted: int = 0

    def __add__(self, other: "DraftRecord") -> "DraftRecord":
        return DraftRecord(self.checked + other.checked, self.accepted + other.accepted)

    def __sub__(self, other: "DraftRecord") -> "DraftRecord":
        return DraftRecord(self.checked - other.checked, self.accepted - other.accepted)


def families(queries: Sequence[Query]) -> list[list[Query]]:
    """The queries that can be packed after one copy of their prompt."""
    by_prompt: dict[Ids, list[Query]] = defaultdict(list)
    for query in queries:
        by_prompt[query.prompt].append(query)
    return [
        part
        for alike in by_prompt.values()
        for part in batches(alike, lambda query: len(query.continuation), PASS_TOKENS)
    ]


def family_tokens(family: Sequence[Query]) -> int:
    return len(family[0].prompt) + sum(len(query.continuation) for query in family)


class Engine(ABC):
    name: str
    context: int
    """The most tokens that a prompt and its reply may have together."""
    packs = False
    """Whether it scores queries after one copy of their prompt, and follows a request's draft."""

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

    def scoring_cost(self, queries: Sequence[Query]) -> int:
        """The tokens that would go through the model. No prefix cache serves vLLM's scoring."""
        rows = families(queries) if self.packs else [[query] for query in queries]
        return sum(map(family_tokens, rows))

    def drafted(self) -> DraftRecord:
        """How the drafts of all requests so far have fared."""
        return DraftRecord()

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
