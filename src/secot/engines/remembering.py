"""An engine that writes its answers to disk, so that a resumed run asks nothing twice.

A search is decided by the answers that it gets. Given the saved ones again, it returns at once to
where it was, however long its problems take to finish.
"""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from secot.engines.base import Choice, DraftRecord, Engine, Query, Request, Scores
from secot.engines.batches import batches
from secot.files import Journal, Row, stable_hash
from secot.stopping import stop_if_requested, stop_requested

Job = TypeVar("Job", Request, Query, Choice)

_TOKENS_AT_ONCE = 2_500_000
"""In the prompts and budgets of one batch. Nothing can be saved while a batch runs."""


class RememberingEngine(Engine):
    def __init__(self, engine: Engine, path: Path, save_seconds: float) -> None:
        self.engine, self.name, self.context = engine, engine.name, engine.context
        self.packs = engine.packs
        self.journal, self.save_seconds = Journal(path), save_seconds
        self.saved = {row["key"]: row for row in self.journal.rows}
        self.unsaved: list[tuple[Any, Any, float]] = []
        self.saved_at = time.monotonic()
        self.replayed_seconds = 0.0
        self.asked = 0
        """Jobs that went to the model, as against those answered from disk."""

    def clock(self) -> float:
        """A saved answer takes the time that it once took."""
        return self.engine.clock() + self.replayed_seconds

    def drafted(self) -> DraftRecord:
        return self.engine.drafted()

    def _answers(self, jobs: Sequence[Job], ask: Callable[[Sequence[Job]], Any]) -> list[Any]:
        answers: dict[Job, Any] = {}
        for job in dict.fromkeys(jobs) if self.saved else ():
            if row := self.saved.get(_key(job)):
                answers[job] = row["answer"]
                self.replayed_seconds += row.get("seconds", 0)
        unanswered = [job for job in dict.fromkeys(jobs) if job not in answers]
        for batch in batches(unanswered, _tokens_in, _TOKENS_AT_ONCE):
            began = self.engine.clock()
            fresh = dict(zip(batch, ask(batch), strict=True))
            seconds_each = (self.engine.clock() - began) / len(batch)
            answers |= fresh
            self.asked += len(batch)
            self.unsaved += [(job, answer, seconds_each) for job, answer in fresh.items()]
            if stop_requested() or time.monotonic() - self.saved_at >= self.save_seconds:
                self._save()
                stop_if_requested("the model's answers so far")
        return [answers[job] for job in jobs]

    def _save(self) -> None:
        rows: list[Row] = [
            {"key": _key(job), "answer": answer, "seconds": seconds}
            for job, answer, seconds in self.unsaved
        ]
        self.journal.rows.clear()
        self.journal.extend(rows)
        self.unsaved, self.saved_at = [], time.monotonic()

    def forget(self) -> None:
        """For when the results that the answers led to are themselves on disk."""
        self.journal.path.unlink(missing_ok=True)
        self.saved, self.unsaved, self.saved_at = {}, [], time.monotonic()

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        return self._answers(requests, self.engine.generate)

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return [Scores(*scores) for scores in self._answers(queries, self.engine.score)]

    def choose(self, choices: Sequence[Choice]) -> list[Sequence[float]]:
        return self._answers(choices, self.engine.choose)


def _key(job: Request | Query | Choice) -> int:
    """A request's last field, its draft, has no bearing on the answer."""
    return stable_hash(job[:-1] if isinstance(job, Request) else job)


def _tokens_in(job: Request | Query | Choice) -> int:
    return len(job[0]) + len(job[1]) + getattr(job, "max_tokens", 0)
