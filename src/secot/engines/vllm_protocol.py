"""What vLLM in process and vLLM behind a server have in common.

vLLM reports a prompt's log-probabilities at temperature 1 only. For a token that it is about to
sample, it reports them at the request's temperature. So each token becomes a request of its own,
and the prefix cache keeps that cheap.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from secot.engines.base import Choice, Engine, Query, Request, Scores
from secot.errors import UserError

_TOKENS_AT_ONCE = 2048

Job = tuple[Sequence[int], dict[str, Any]]
"""A prompt, and its sampling options."""
Places = Sequence[dict[int, float]]
"""For each place, the log-probabilities of the given token and of the likeliest."""


class VllmLike(Engine):
    @abstractmethod
    def _prompt_logprobs(self, jobs: Sequence[Job], starts: Sequence[int]) -> Iterable[Places]:
        """Run the jobs, and give the places of each one's prompt from its start on."""

    @abstractmethod
    def _next_logprobs(self, asked: Sequence[tuple[Choice, float]]) -> list[Sequence[float]]:
        """Each choice comes with its temperature."""

    def _choose(self, choices: Sequence[Choice]) -> list[Sequence[float]]:
        """Not through a prompt's log-probabilities, which bypass the prefix cache."""
        return self._next_logprobs([(choice, 1) for choice in choices])

    def _score_plain(self, queries: Sequence[Query]) -> list[Scores]:
        """At temperature 1."""
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 1}
        jobs = [(query.prompt + query.continuation, options) for query in queries]
        found = self._prompt_logprobs(jobs, [len(query.prompt) for query in queries])
        return [_read_scores(query, places) for query, places in zip(queries, found, strict=True)]

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        singles = (
            (Choice(q.prompt + q.continuation[:i], (token,)), q.temperature)
            for q in queries
            if q.temperature != 1
            for i, token in enumerate(q.continuation)
        )
        batches = iter(lambda: list(islice(singles, _TOKENS_AT_ONCE)), [])
        tempered = (value for batch in batches for [value] in self._next_logprobs(batch))
        return [
            scores
            if query.temperature == 1
            else scores._replace(logprobs=list(islice(tempered, len(query.continuation))))
            for query, scores in zip(queries, self._score_plain(queries), strict=True)
        ]


def sampling_options(request: Request) -> dict[str, Any]:
    """Every option is spelt out, so that no default of a checkpoint or a server can apply."""
    if request.temperature and not 0.01 <= request.temperature <= 2:
        raise UserError("temperature: vLLM takes 0, or 0.01 to 2; use --engine transformers")
    return {
        "max_tokens": request.max_tokens,
        "stop_token_ids": list(request.stop),
        "temperature": request.temperature,
        "seed": request.seed if request.temperature else None,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
    }


def next_token_options(choice: Choice, temperature: float) -> dict[str, Any]:
    options = sampling_options(Request(choice.prompt, (), 1, (), temperature))
    wanted = {"logprobs": len(choice.tokens), "logprob_token_ids": list(choice.tokens)}
    return {**options, "seed": None, **wanted}


def _read_scores(query: Query, places: Places) -> Scores:
    """A tie goes to the lower id, as argmax."""
    return Scores(
        [place[token] for place, token in zip(places, query.continuation, strict=True)],
        [min((-logprob, token) for token, logprob in place.items())[1] for place in places],
    )
