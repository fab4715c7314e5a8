"""Problems become checked rows of a data set, a chunk at a time and in several processes."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import psutil
from joblib import Parallel, cpu_count, delayed

from secot.data.card import COMPLETION_LENGTH, Example
from secot.data.settings import DataSettings
from secot.data.splits import split_problems
from secot.errors import UserError
from secot.files import Row, read_rows, stable_hash
from secot.models.codec import Codec
from secot.scratch import hook
from secot.search.tree import SearchTree
from secot.tasks import content_key, grade, load_task, parse_problem
from secot.tasks.base import Message, Task, Verdict
from secot.tasks.reading.final import SPECIAL_TOKEN
from secot.traces.format import END_THINK, THINK
from secot.traces.messages import saved_answer
from secot.traces.writer import NEEDS_PROPOSER, gold_tree, write_trace

CHUNK = 200
_FEW_CHUNKS = 2
"""So little work that starting processes would cost more than it saves."""

Chunk = range | list[tuple[int, tuple[str, Row]]]
"""Row numbers to draw, or numbered rows of a file, each with its place."""
Searcher = Callable[[Sequence[Any]], list[SearchTree]]


class _Item(NamedTuple):
    row: int
    id: str
    where: str
    problem: Any
    sizes_passed: int = 0
    given: Row | None = None
    """The row, if the problem is from a file."""


class RowMaker:
    """For one split."""

    def __init__(self, settings: DataSettings, task: Task[Any], split: str) -> None:
        self.settings, self.task, self.split = settings, task, split
        self.trace_format = settings.resolve(task)

    def chunks(
        self, size: int | None, done: int, search: Searcher | None
    ) -> Iterable[list[Example]]:
        """The examples after the first `done`, in order. `search` stands in for the solver."""
        chunks = self._inputs(size, done)
        first = list(islice(chunks, _FEW_CHUNKS + 1))
        is_little = len(first) <= _FEW_CHUNKS or (size and self.task.pool(self.split) is not None)
        workers = self.settings.workers or (1 if is_little else cpu_count())
        if search or workers == 1:
            return (self.examples(chunk, search) for chunk in chain(first, chunks))
        settings = self.settings.model_dump_json()
        jobs = (delayed(_in_worker)(settings, self.split, chunk) for chunk in chain(first, chunks))
        return Parallel(
            workers,
            return_as="generator",
            batch_size=1,
            initializer=_end_with,
            initargs=(os.getpid(),),
        )(jobs)

    def _inputs(self, size: int | None, done: int) -> Iterator[Chunk]:
        if file := self.settings.file:
            read = read_rows if self.settings.traces else self.task.read
            rows = islice(enumerate(read(file)), done, None)
            return iter(lambda: list(islice(rows, CHUNK)), [])
        assert size is not None
        return (range(start, min(start + CHUNK, size)) for start in range(done, size, CHUNK))

    def examples(self, chunk: Chunk, search: Searcher | None = None) -> list[Example]:
        items = self._items(chunk)
        if self.settings.traces:
            return [self._own_trace(item) for item in items]
        for item in items:
            if self.trace_format.trace != "direct" and not self.task.has_working(item.problem):
                raise UserError(
                    f"{item.where}: the problem has an answer and no working; give its steps in a "
                    "`solution` column, or use --trace direct"
                )
        trees = search([item.problem for item in items]) if search else map(self._solve, items)
        return [self._solver_trace(item, tree) for item, tree in zip(items, trees, strict=True)]

    def _items(self, chunk: Chunk) -> list[_Item]:
        task, split = self.task, self.split
        if isinstance(chunk, range):
            drawn = zip(chunk, split_problems(task, split, self.settings.seed, chunk), strict=True)
            return [_Item(i, f"{split}-{i}", f"{split} row {i + 1}", *pair) for i, pair in drawn]
        return [
            _Item(
                index,
                str(row.get("id", f"{split}-{index}")),
                where,
                parse_problem(task, row.get("problem", row), where),
                given=row,
            )
            for index, (where, row) in chunk
        ]

    def _solve(self, item: _Item) -> SearchTree:
        try:
            return gold_tree(self.task, item.problem, self.trace_format)
        except UserError as error:
            if str(error) == NEEDS_PROPOSER:
                raise
            problem = json.dumps(self.task.dump(item.problem))
            raise UserError(f"{item.where}: {error}; it is {problem:.200}") from None

    def _own_trace(self, item: _Item) -> Example:
        _, completion, cut_off = saved_answer(item.given or {}, item.where)
        completion = _as_a_whole_reply(completion)
        verdict = grade(self.task, item.problem, completion, cut_off)
        if token := SPECIAL_TOKEN.search(completion):
            verdict = Verdict("runs past its end", f"there is more text after {token[0]}")
        if verdict.failure is None:
            return self._example(item, completion)
        if self.settings.wrong == "drop":
            return Example("", 0, {}, failure=verdict.failure)
        detail = f": {verdict.detail}" if verdict.detail else ""
        raise UserError(
            f"{item.where}: the trace is not correct ({verdict.failure}{detail}); mend it, or "
            "leave wrong ones out with --wrong drop"
        )

    def _solver_trace(self, item: _Item, tree: SearchTree) -> Example:
        task, problem = self.task, item.problem
        completion = write_trace(task, tree, self.trace_format)
        if failure := grade(task, problem, completion).failure:
            if self.trace_format.depth_first:
                failure += "; depth_first needs problems with only one solution"
            raise UserError(
                f"{item.where}: its gold trace fails the task's own checker ({failure})"
            )
        return self._example(item, completion)

    def _example(self, item: _Item, completion: str) -> Example:
        task, problem = self.task, item.problem
        row: Row = {
            "id": item.id,
            "problem": task.dump(problem),
            "prompt": task.prompt(problem),
            "completion": [{"role": "assistant", "content": completion}],
        }
        if self.split == "train":
            seed = stable_hash(self.settings.seed, item.id)
            row |= hook.augmented_columns(task, problem, self.trace_format, item.row, seed)
        measures = task.features(problem) | self._lengths(row["prompt"], completion)
        return Example(
            json.dumps(row) + "\n", content_key(task, problem), measures, item.sizes_passed
        )

    def _lengths(self, prompt: list[Message], completion: str) -> dict[str, float]:
        lengths: dict[str, float] = {
            "prompt characters": sum(len(message["content"]) for message in prompt),
            COMPLETION_LENGTH: len(completion),
        }
        if self.settings.tokenizer:
            codec = _codec(self.settings.tokenizer, self.settings.trust_remote_code)
            lengths["prompt tokens"] = len(codec.prompt_ids(prompt))
            lengths["completion tokens"] = len(codec.completion_ids(completion))
        return lengths


def _as_a_whole_reply(text: str) -> str:
    """Without its writer's end token, and with the think tag that its writer's prompt held."""
    text = re.sub(rf"(?:{SPECIAL_TOKEN.pattern})\s*\Z", "", text)
    is_unopened = END_THINK.strip() in text and THINK.strip() not in text
    return THINK + text if is_unopened else text


@lru_cache(maxsize=1)
def _codec(model: str, trust_remote_code: bool) -> Codec:
    return Codec.load(model, trust_remote_code).with_markers()


def _end_with(parent: int) -> None:
    """Run in each worker. A parent that is killed cannot end its workers, so they watch it."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _in_worker(settings: str, split: str, chunk: Chunk) -> list[Example]:
    return _worker_maker(settings, split).examples(chunk)


@lru_cache(maxsize=1)
def _worker_maker(settings_json: str, split: str) -> RowMaker:
    settings = DataSettings.model_validate_json(settings_json)
    return RowMaker(settings, load_task(settings.task, settings.task_options), split)
