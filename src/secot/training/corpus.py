"""A data set as a trainer needs it: checked, tokenized once, and mapped from disk by every rank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from random import Random
from typing import IO, Any, NamedTuple, Self

import numpy as np

from secot.errors import UserError
from secot.files import Row, file_hash, read_rows, stable_hash
from secot.models.codec import Codec, Ids
from secot.progress import progress
from secot.records.runs import read_run, read_versioned
from secot.tasks import content_key, load_task, parse_problem, read_problems, recorded_task
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat
from secot.traces.parser import split_blocks


class Example(NamedTuple):
    where: str
    problem: Any
    prompt: list[Message]
    completion: str
    decoy_blocks: Sequence[Sequence[str]] = ()
    """Each as its header and its body."""


@dataclass(frozen=True)
class Corpus:
    folder: Path
    card: Row
    task: Task[Any]
    trace_format: TraceFormat

    @classmethod
    def open(cls, folder: Path, task: str | None) -> Self:
        read_run(folder, "data")
        card = read_versioned(folder / "card.json")
        if "train" not in card["splits"]:
            raise UserError(f"{folder} has no train split")
        if task and task.lower() != card["task"].lower():
            raise UserError(f"{folder} holds {card['task']} problems, not {task}")
        loaded = load_task(recorded_task(card["task"], task, folder), card["task_options"])
        return cls(folder, card, loaded, TraceFormat.of(card["format"]))

    def hashes(self) -> dict[str, str]:
        names = [
            f"{split}.jsonl" for split in ("train", "validation") if split in self.card["splits"]
        ]
        return {name: file_hash(self.folder / name) for name in names}

    def examples(self) -> Iterator[Example]:
        for where, row in read_rows(self.folder / "train.jsonl"):
            problem = parse_problem(self.task, row.get("problem"), where)
            try:
                completion, decoys = row["completion"][-1]["content"], row.get("decoy_blocks", ())
                yield Example(where, problem, row["prompt"], completion, decoys)
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{where}: expected prompt and completion messages") from None

    def texts(self) -> Iterator[list[str]]:
        for example in self.examples():
            yield [*(message["content"] for message in example.prompt), example.completion]

    def problems(self, split: str) -> Iterator[Any]:
        if split in self.card["splits"]:
            yield from (
                pair[1] for pair in read_problems(self.task, self.folder / f"{split}.jsonl")
            )


@dataclass
class Coverage:
    """Which problems a model was trained on."""

    task: Task[Any]
    keys: set[int] = field(default_factory=set)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def add(self, problem: Any) -> None:
        self.keys.add(content_key(self.task, problem))
        sizes = self.task.features(problem)
        for axis in self.task.axes:
            low, high = self.ranges.get(axis, (sizes[axis], sizes[axis]))
            self.ranges[axis] = min(low, sizes[axis]), max(high, sizes[axis])

    def refuse_overlap(self, problems: Sequence[Any], split: str) -> None:
        for number, problem in enumerate(problems, 1):
            if content_key(self.task, problem) in self.keys:
                raise UserError(f"{split} row {number} is also a training problem")


class Encoded(NamedTuple):
    prompt: Sequence[int]
    branches: Sequence[tuple[Sequence[int], int]]
    """Each one's ids, and how many of them the decoder writes."""

    @property
    def length(self) -> int:
        """Of the longest sequence that the model sees."""
        return len(self.prompt) + max(len(ids) for ids, _ in self.branches)

    @property
    def tokens(self) -> int:
        return len(self.prompt) - 1 + sum(len(ids) for ids, _ in self.branches)


def some_blocks(row: Encoded, most: int, random: Random) -> Encoded:
    """The root, the block that finds the goal, and a random choice of those between."""
    if len(row.branches) <= most:
        return row
    root, *between, last = row.branches
    return Encoded(row.prompt, [root, *random.sample(between, most - 2), last])


def encode(codec: Codec, examples: Sequence[Example], tree_mode: bool) -> Iterator[Encoded]:
    prompts = codec.encode_all([codec.prompt_text(example.prompt) for example in examples])
    if not tree_mode:
        completions = codec.encode_all([example.completion for example in examples])
        for prompt, ids in zip(prompts, completions, strict=True):
            yield Encoded(prompt, [((*ids, codec.terminator), 0)])
        return
    for prompt, example in zip(prompts, examples, strict=True):
        yield Encoded(prompt, _encode_blocks(codec, split_blocks(example.completion)))


def _encode_blocks(codec: Codec, blocks: Sequence[Sequence[str]]) -> list[tuple[Ids, int]]:
    pairs = (map(codec.encode_short, block) for block in blocks)
    return [(header + body, len(header)) for header, body in pairs]


@dataclass
class TokenCounts:
    """What tokenizing a corpus found."""

    coverage: Coverage
    tokens: list[int] = field(default_factory=list)
    prompt_tokens: int = 0
    longest: int = 0
    longest_reply: int = 0
    longest_block: int = 0
    heaviest: Encoded | None = None
    """The kept row that takes the most memory."""
    too_long: Counter[str] = field(default_factory=Counter)
    """Rows over the limit, by the problem's size."""
    first_too_long: str = ""


def tokenize(
    corpus: Corpus,
    codec: Codec,
    limit: int,
    file: IO[bytes] | None = None,
    max_blocks: int | None = None,
) -> TokenCounts:
    """A row is stored as its size, prompt length, branch count, (length, given) pairs and ids."""
    counts, task = TokenCounts(Coverage(corpus.task)), corpus.task
    examples = corpus.examples()
    with progress("tokenize", corpus.card["splits"]["train"]["count"]) as bar:
        while batch := list(islice(examples, 256)):
            for example, row in zip(
                batch, encode(codec, batch, corpus.trace_format.tree_mode), strict=True
            ):
                written = [len(ids) - given for ids, given in row.branches]
                counts.longest_reply = max(counts.longest_reply, sum(written))
                counts.longest_block = max(counts.longest_block, *written)
                if max_blocks:
                    row = some_blocks(row, max_blocks, Random(stable_hash(row.prompt)))
                decoys = _encode_blocks(codec, example.decoy_blocks)
                row = Encoded(row.prompt, [*row.branches, *decoys])
                counts.longest = max(counts.longest, row.length)
                if row.length > limit:
                    size = task.features(example.problem)
                    counts.too_long[", ".join(f"{a} {size[a]:g}" for a in task.axes)] += 1
                    counts.first_too_long = (
                        counts.first_too_long or f"{example.where} has {row.length:,} tokens"
                    )
                    continue
                counts.coverage.add(example.problem)
                counts.tokens.append(row.tokens)
                counts.prompt_tokens += len(row.prompt)
                if not counts.heaviest or row.tokens > counts.heaviest.tokens:
                    counts.heaviest = row
                if file:
                    shape = [n for ids, given in row.branches for n in (len(ids), given)]
                    ids = [token for branch, _ in row.branches for token in branch]
                    flat = [len(row.prompt), len(row.branches), *shape, *row.prompt, *ids]
                    file.write(np.array([len(flat), *flat], np.int32).tobytes())
            bar.update(len(batch))
    return counts


class TokenStore:
    def __init__(self, path: Path) -> None:
        self.data = np.asarray(np.memmap(path, np.int32, "r"))
        self.starts = []
        at = 0
        while at < len(self.data):
            self.starts.append(at + 1)
            at += 1 + int(self.data[at])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Encoded:
        at = self.starts[index]
        prompt_length, count = self.data[at : at + 2].tolist()
        shape = self.data[at + 2 : at + 2 + 2 * count].reshape(-1, 2).tolist()
        at += 2 + 2 * count + prompt_length
        prompt, branches = self.data[at - prompt_length : at], []
        for length, given in shape:
            branches.append((self.data[at : at + length], given))
            at += length
        return Encoded(prompt, branches)  # type: ignore[arg-type]
