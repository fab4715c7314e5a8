"""The driver: all searches advance together, and each round is one batch for the engine."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from secot.engines.base import Choice, Engine, Query, Request

T = TypeVar("T")

Job = Request | Query | Choice
Search = Generator[Sequence[Job], list[Any], T]
"""It yields jobs, and is sent the answer to each: ids, `Scores` or log-probabilities."""
Ready = Callable[[Sequence[Job]], list[Any] | None]
"""The answers to some jobs, if all of them are known without asking the model."""


@dataclass
class Cost:
    calls: int = 0
    prompt_tokens: int = 0
    """Summed over calls, whether or not a cache spared the work."""
    completion_tokens: int = 0
    seconds: float = 0
    """The search's share of each batch's wall time, by tokens produced or scored."""


def drive(
    engine: Engine, searches: Sequence[Search[T]], ready: Ready = lambda _: None
) -> list[tuple[T, Cost]]:
    """A search whose answers are `ready` goes on at once, and waits for no round."""
    per_token = Cost()
    everything = together([_metered(search, per_token, ready) for search in searches])
    answers: Any = None
    while True:
        try:
            jobs = everything.send(answers)
        except StopIteration as stop:
            return stop.value
        start = engine.clock()
        by_kind = {
            Request: iter(engine.generate([job for job in jobs if isinstance(job, Request)])),
            Query: iter(engine.score([job for job in jobs if isinstance(job, Query)])),
            Choice: iter(engine.choose([job for job in jobs if isinstance(job, Choice)])),
        }
        answers = [next(by_kind[type(job)]) for job in jobs]
        per_token.seconds = (engine.clock() - start) / max(_work(jobs, answers), 1)


def _work(jobs: Sequence[Job], answers: Sequence[Any]) -> int:
    pairs = zip(jobs, answers, strict=True)
    return sum(len(answer if isinstance(job, Request) else job[1]) for job, answer in pairs)


def _metered(search: Search[T], per_token: Cost, ready: Ready) -> Search[tuple[T, Cost]]:
    cost = Cost()
    answers: Any = None
    while True:
        try:
            jobs = search.send(answers)
        except StopIteration as stop:
            return stop.value, cost
        if (answers := ready(jobs)) is None:
            answers = yield jobs
            cost.seconds += per_token.seconds * _work(jobs, answers)
        cost.calls += len(jobs)
        for job, answer in zip(jobs, answers, strict=True):
            cost.prompt_tokens += len(job.prompt) + (0 if isinstance(job, Choice) else len(job[1]))
            cost.completion_tokens += len(answer) if isinstance(job, Request) else 0


def together(searches: Sequence[Search[T]]) -> Search[list[T]]:
    """Several searches as one, so that their jobs share each round."""
    results: dict[int, T] = {}
    inboxes: dict[int, Any] = dict.fromkeys(range(len(searches)))
    while inboxes:
        asked = {}
        for index, inbox in inboxes.items():
            try:
                asked[index] = searches[index].send(inbox)
            except StopIteration as stop:
                results[index] = stop.value
        answers = iter((yield [job for batch in asked.values() for job in batch]) if asked else [])
        inboxes = {index: [next(answers) for _ in batch] for index, batch in asked.items()}
    return [results[index] for index in range(len(searches))]
