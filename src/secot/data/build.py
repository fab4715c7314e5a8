"""`secot data`: problems become checked traces, streamed to one JSONL file per split."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from joblib import Parallel, cpu_count, delayed
from pydantic import Field, model_validator

from secot.data.card import Example, Tally, refuse_leaks, write_card
from secot.data.examples import as_turns, training_examples
from secot.data.splits import check_count, split_problems
from secot.decoding.bootstrap import Bootstrapper, BootstrapSettings
from secot.engines.opening import open_engine
from secot.engines.remembering import RememberingEngine
from secot.errors import UserError
from secot.files import Row, atomic, file_hash, read_json, stable_hash
from secot.models.checkpoints import model_hash
from secot.models.codec import Codec
from secot.models.provenance import read_record
from secot.progress import progress
from secot.records.runs import RunSettings, open_run, staged
from secot.scratch import hook
from secot.search.tree import SearchTree
from secot.tasks import content_key, grade, load_task, parse_problem, read_problems, source_hashes
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat
from secot.traces.writer import NEEDS_PROPOSER, gold_tree, write_trace

_CHUNK = 200
_ANSWERS = ".answers.jsonl"


class DataSettings(RunSettings, BootstrapSettings, TraceFormat):
    """Build a data set of traces."""

    task: str
    """gridworld, game24, gsm8k, prontoqa, or my_package.module:MyTask."""
    out: Path
    """The folder to write."""
    task_options: dict[str, Any] = Field(default={})
    """The task's own options, as in --task_options.family scatter."""
    problems: Path | None = None
    """Write traces for all the problems in this file, in order, as one split."""
    count: int | None = Field(default=None, ge=1)
    """Draw this many problems, as one split."""
    split: str | None = Field(default=None, pattern=r"^\w[\w-]*$")
    """The name of that one split (default: train)."""
    sizes: dict[str, int] = Field(default={})
    """Rows per split, in place of the task's defaults; 0 leaves a split out."""
    seed: int = 0
    tokenizer: str | None = None
    """A model whose token counts the data card should give."""
    workers: int | None = Field(default=None, ge=1)
    """Processes (default: one per core). The output does not depend on it."""

    free_on_resume = frozenset(
        {"workers", "problems", "proposer", *BootstrapSettings.speed_settings}
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.problems, self.count, self.sizes))) > 1:
            raise ValueError("give only one of problems, count and sizes")
        if self.sizes and self.split:
            raise ValueError("split names a single split, so it cannot go with sizes")
        return self


class _Item(NamedTuple):
    row: int
    id: str
    where: str
    problem: Any
    sizes_passed: int = 0


def build_data(settings: DataSettings) -> Row:
    """Write the data set, and return its card."""
    settings = staged(settings, "data")
    task = load_task(settings.task, settings.task_options)
    trace_format = settings.resolve(task)
    sizes = split_sizes(settings, task)
    if settings.proposer and not trace_format.searches:
        raise UserError(f"proposer has no meaning for {trace_format.trace} traces; leave it out")
    inputs = source_hashes(task)
    if settings.problems:
        inputs["problems"] = file_hash(settings.problems)
    if settings.proposer:
        inputs["proposer"] = model_hash(settings.proposer)
    with open_run(settings.out, "data", settings, inputs) as run:
        if run.finished:
            return dict(read_json(settings.out / "card.json"))
        facts = {
            "task": settings.task,
            "task_options": task.options.model_dump(mode="json"),
            "format": trace_format.model_dump(),
            "seed": settings.seed,
            "augmentations": hook.augmentations(task),
            "tokenizer": settings.tokenizer,
        }
        tallies = {split: Tally() for split in sizes}
        # No split's file appears until all of them have passed the leak check.
        with ExitStack() as stack:
            bootstrapper = None
            if settings.proposer:
                codec = Codec.load(settings.proposer, settings.trust_remote_code)
                shots = _shots(settings, task)
                engine = RememberingEngine(
                    stack.enter_context(open_engine(settings.proposer, settings)),
                    settings.out / _ANSWERS,
                    save_seconds=0,
                )
                bootstrapper = Bootstrapper(
                    engine, codec, task, trace_format, settings, shots, settings.seed
                )
            for split, size in sizes.items():
                file = stack.enter_context(atomic(settings.out / f"{split}.jsonl"))
                with progress(split, size) as bar:
                    for example in _examples(settings, task, split, size, bootstrapper):
                        file.write(example.line)
                        tallies[split].add(example)
                        bar.update()
            if settings.problems and not any(tally.keys for tally in tallies.values()):
                raise UserError(f"{settings.problems} holds no problems")
            refuse_leaks(tallies)
            facts["bootstrap"] = bootstrapper.statistics() if bootstrapper else None
        if bootstrapper:
            run.note(model_calls_in_last_attempt=engine.asked)
        run.scratch.append(settings.out / _ANSWERS)
        return write_card(settings.out, facts, tallies)


def _shots(settings: DataSettings, task: Task[Any]) -> list[Message]:
    """Worked examples that show a proposer the format, unless secot has trained it on that."""
    assert settings.proposer
    if read_record(settings.proposer):
        return []
    # These examples only shape the wrong branches of gold traces, so they need not be held out.
    if settings.problems:
        problems = [problem for _, problem in islice(read_problems(task, settings.problems), 2)]
    else:
        problems = training_examples(task, 2, settings.seed, ())
    trace_format = TraceFormat(
        trace="cot", direction=settings.resolve(task).search_direction
    ).resolve(task)
    return as_turns(task, problems, trace_format)


def split_sizes(settings: DataSettings, task: Task[Any]) -> dict[str, int | None]:
    split = settings.split or "train"
    if settings.problems:
        return {split: None}
    if settings.count or settings.split:
        sizes = {split: settings.count or task.split_sizes().get(split, 0)}
    else:
        sizes = task.split_sizes() | settings.sizes
    for name, size in sizes.items():
        check_count(task, name, size)
    if not any(sizes.values()):
        raise UserError("sizes: every split is empty")
    return {name: size for name, size in sizes.items() if size}


def _examples(
    settings: DataSettings,
    task: Task[Any],
    split: str,
    size: int | None,
    bootstrapper: Bootstrapper | None,
) -> Iterator[Example]:
    chunks: Iterable[Any]
    if settings.problems:
        rows = enumerate(task.read(settings.problems))
        chunks = iter(lambda: list(islice(rows, _CHUNK)), [])
        small = settings.problems.stat().st_size < 2_000_000
    else:
        assert size is not None
        chunks = (range(start, min(start + _CHUNK, size)) for start in range(0, size, _CHUNK))
        small = size <= 2 * _CHUNK or task.pool(split) is not None
    workers = settings.workers or (1 if small else cpu_count())
    if bootstrapper or workers == 1:
        search = bootstrapper.trees if bootstrapper else None
        results = (_chunk_examples(settings, task, split, chunk, search) for chunk in chunks)
    else:
        jobs = (delayed(_in_worker)(settings.model_dump_json(), split, chunk) for chunk in chunks)
        results = Parallel(workers, return_as="generator", batch_size=1)(jobs)
    for examples in results:
        yield from examples


def _in_worker(settings_json: str, split: str, chunk: Any) -> list[Example]:
    return _chunk_examples(*_worker_state(settings_json), split, chunk, None)


@lru_cache(maxsize=1)
def _worker_state(settings_json: str) -> tuple[DataSettings, Task[Any]]:
    settings = DataSettings.model_validate_json(settings_json)
    return settings, load_task(settings.task, settings.task_options)


def _items(settings: DataSettings, task: Task[Any], split: str, chunk: Any) -> list[_Item]:
    if isinstance(chunk, range):
        drawn = zip(chunk, split_problems(task, split, settings.seed, chunk), strict=True)
        return [_Item(i, f"{split}-{i}", f"{split} row {i + 1}", *pair) for i, pair in drawn]
    return [
        _Item(
            index,
            str(row.get("id", f"{split}-{index}")),
            where,
            parse_problem(task, row.get("problem", row), where),
        )
        for index, (where, row) in chunk
    ]


def _chunk_examples(
    settings: DataSettings,
    task: Task[Any],
    split: str,
    chunk: Any,
    search: Callable[[Sequence[Any]], list[SearchTree]] | None,
) -> list[Example]:
    trace_format = settings.resolve(task)
    items = _items(settings, task, split, chunk)
    if (
        trace_format.searches
        and not search
        and task.space(items[0].problem, trace_format.search_direction) is None
    ):
        raise UserError(NEEDS_PROPOSER)
    trees = search([item.problem for item in items]) if search else None
    examples = []
    for index, (row_number, name, where, problem, sizes_passed) in enumerate(items):
        try:
            tree = trees[index] if trees else gold_tree(task, problem, trace_format)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        completion = write_trace(task, tree, trace_format)
        if failure := grade(task, problem, completion).failure:
            failure += (
                "; depth_first needs problems with only one solution" * trace_format.depth_first
            )
            raise UserError(f"{where}: its gold trace fails the task's own checker ({failure})")
        row = {
            "id": name,
            "problem": task.dump(problem),
            "prompt": task.prompt(problem),
            "completion": [{"role": "assistant", "content": completion}],
        }
        if split == "train":
            seed = stable_hash(settings.seed, name)
            row |= hook.augmented_columns(task, problem, trace_format, row_number, seed)
        prompt: Any = row["prompt"]
        measures = task.features(problem) | {
            "prompt characters": sum(len(message["content"]) for message in prompt),
            "completion characters": len(completion),
        }
        if settings.tokenizer:
            codec = _codec(settings.tokenizer)
            measures["prompt tokens"] = len(codec.prompt_ids(prompt))
            measures["completion tokens"] = len(codec.completion_ids(completion))
        line = json.dumps(row) + "\n"
        examples.append(Example(line, content_key(task, problem), measures, sizes_passed))
    return examples


@lru_cache(maxsize=1)
def _codec(model: str) -> Codec:
    return Codec.load(model).with_markers()


def print_card(card: Row) -> None:
    for name, split in card["splits"].items():
        print(f"{name}: {split['count']:,} rows")
