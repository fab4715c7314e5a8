"""A data set as a trainer needs it: checked, tokenized once, and mapped from disk by every rank."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from random import Random
from typing import IO, Any, NamedTuple, Self

import numpy as np

from secot.data.card import is_unchanged
from secot.errors import UserError
from secot.files import file_hash, read_rows, stable_hash
from secot.models.codec import Codec, Ids
from secot.progress import progress
from secot.records.data_card import DataCard
from secot.records.origin import Origin, resolve
from secot.records.rounds import Rounds
from secot.records.run_record import read_run
from secot.tasks import (
    code_hash,
    content_key,
    parse_problem,
    read_problems,
)
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat
from secot.traces.parser import split_blocks


class Example(NamedTuple):
    where: str
    problem: Any
    prompt: list[Message]
    completion: str
    extra_blocks: Sequence[Sequence[str]] = ()
    """For tree mode to train on beside the completion's, each as its header and its body."""


@dataclass(frozen=True)
class Corpus:
    folder: Path
    card: DataCard
    origin: Origin
    task: Task[Any]
    trace_format: TraceFormat

    @classmethod
    def open(cls, folder: Path, task: str | None) -> Self:
        read_run(folder, "data", "round")
        if not (folder / DataCard.file_name).exists() and (folder / Rounds.file_name).exists():
            raise UserError(f"{folder} wrote no data set, as {Rounds.read(folder).stopped}")
        card = DataCard.read(folder)
        if "train" not in card.splits:
            raise UserError(f"{folder} has no train split")
        if task and not card.origin.is_for(task):
            raise UserError(f"{folder} holds {card.origin.task} problems, not {task}")
        origin, loaded = resolve([card.origin], task, source=folder)
        return cls(folder, card, origin, loaded, origin.steps_format(loaded))

    def hashes(self) -> dict[str, str]:
        names = [f"{split}.jsonl" for split in ("train", "validation") if split in self.card.splits]
        return {name: file_hash(self.folder / name) for name in names} | code_hash(self.task)

    def refuse_edited_traces(self) -> None:
        """A model would carry the card's label for traces that it never saw."""
        if not is_unchanged(file := self.folder / "train.jsonl", self.card.splits["train"]):
            raise UserError(
                f"{file} has changed since `secot data` wrote it, so its card no longer describes "
                f"it; to train on traces of your own, run: secot data --task {self.origin.task} "
                f"--traces {file} --name LABEL --out DIR"
            )

    def examples(self) -> Iterator[Example]:
        for where, row in read_rows(self.folder / "train.jsonl"):
            problem = parse_problem(self.task, row.get("problem"), where)
            try:
                completion = row["completion"][-1]["content"]
                yield Example(
                    where, problem, row["prompt"], completion, row.get("decoy_blocks", ())
                )
            except (KeyError, IndexError, TypeError):
                raise UserError(f"{where}: expected prompt and completion messages") from None

    def texts(self) -> Iterator[list[str]]:
        for example in self.examples():
            yield [*(message["content"] for message in example.prompt), example.completion]

    def problems(self, split: str) -> Iterator[Any]:
        if split in self.card.splits:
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
    opening: Sequence[int] = ()
    """What every kept prompt begins with."""
    longest: int = 0
    longest_reply: int = 0
    longest_block: int = 0
    heaviest: Encoded | None = None
    """The kept row that takes the most memory."""
    too_long: Counter[str] = field(default_factory=Counter)
    """Rows over the limit, by the problem's size."""
    first_too_long: str = ""

    def measure_replies(self, row: Encoded) -> None:
        written = [len(ids) - given for ids, given in row.branches]
        self.longest_reply = max(self.longest_reply, sum(written))
        self.longest_block = max(self.longest_block, *written)

    def keep(self, example: Example, row: Encoded) -> None:
        self.coverage.add(example.problem)
        so_far = self.opening if self.tokens else row.prompt[:-1]
        self.opening = commonprefix([tuple(so_far), tuple(row.prompt)])  # noqa: RUF071
        self.tokens.append(row.tokens)
        self.prompt_tokens += len(row.prompt)
        if not self.heaviest or row.tokens > self.heaviest.tokens:
            self.heaviest = row

    def leave_out(self, example: Example, row: Encoded) -> None:
        task = self.coverage.task
        size = task.features(example.problem)
        self.too_long[", ".join(f"{axis} {size[axis]:g}" for axis in task.axes)] += 1
        self.first_too_long = self.first_too_long or f"{example.where} has {row.length:,} tokens"


def tokenize(
    corpus: Corpus,
    codec: Codec,
    limit: int,
    file: IO[bytes] | None = None,
    max_blocks: int | None = None,
) -> TokenCounts:
    """Count the rows, and write those within `limit` to `file`, for `TokenStore`."""
    corpus.refuse_edited_traces()
    counts = TokenCounts(Coverage(corpus.task))
    for example, row in _encoded_rows(corpus, codec):
        counts.measure_replies(row)
        if max_blocks:
            row = some_blocks(row, max_blocks, Random(stable_hash(row.prompt)))
        row = Encoded(row.prompt, [*row.branches, *_encode_blocks(codec, example.extra_blocks)])
        counts.longest = max(counts.longest, row.length)
        if row.length > limit:
            counts.leave_out(example, row)
            continue
        counts.keep(example, row)
        if file:
            file.write(_as_bytes(row))
    return counts


def _encoded_rows(corpus: Corpus, codec: Codec) -> Iterator[tuple[Example, Encoded]]:
    examples = corpus.examples()
    with progress("tokenize", corpus.card.splits["train"].count) as bar:
        while batch := list(islice(examples, 256)):
            yield from zip(batch, encode(codec, batch, corpus.trace_format.tree_mode), strict=True)
            bar.update(len(batch))


def _as_bytes(row: Encoded) -> bytes:
    """Its size, its prompt's length, its number of branches, their (length, given), and all ids."""
    shape = [n for ids, given in row.branches for n in (len(ids), given)]
    ids = [token for branch, _ in row.branches for token in branch]
    flat = [len(row.prompt), len(row.branches), *shape, *row.prompt, *ids]
    return np.array([len(flat), *flat], np.int32).tobytes()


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
