"""An engine that writes every answer to disk, so that a resumed run asks nothing twice."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from secot.files import Journal, stable_hash
from secot.models.engine import Engine, Query, Request, Scores

_JOBS_AT_ONCE = 1024


class RememberingEngine(Engine):
    def __init__(self, engine: Engine, path: Path) -> None:
        self.engine, self.name, self.context = engine, engine.name, engine.context
        self.journal = Journal(path)
        self.known = {row["key"]: row["answer"] for row in self.journal.rows}
        self.asked = 0
        """Jobs that went to the model, as against those answered from disk."""

    def _answers(self, jobs: Sequence[Any], ask: Callable[[Any], Sequence[Any]]) -> list[Any]:
        keys = [stable_hash(job) for job in jobs]
        fresh = [
            (key, job)
            for key, job in dict(zip(keys, jobs, strict=True)).items()
            if key not in self.known
        ]
        for start in range(0, len(fresh), _JOBS_AT_ONCE):
            batch_keys, batch = zip(*fresh[start : start + _JOBS_AT_ONCE], strict=True)
            answers = dict(zip(batch_keys, ask(batch), strict=True))
            self.journal.rows.clear()
            self.journal.extend([{"key": key, "answer": value} for key, value in answers.items()])
            self.known |= answers
            self.asked += len(batch)
        return [self.known[key] for key in keys]

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        return self._answers(requests, self.engine.generate)

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return [Scores(*scores) for scores in self._answers(queries, self.engine.score)]
