"""A split's file while it grows. After a kill, it goes on from its last whole chunk."""

import os
from collections.abc import Sequence
from pathlib import Path

from secot.data.card import Example, Tally
from secot.files import Journal


class Part:
    def __init__(self, folder: Path, split: str) -> None:
        self.file, self.finished = folder / f".{split}.part", folder / f"{split}.jsonl"
        self.journal = Journal(folder / f".{split}.journal.part")
        self.tally = Tally()
        for chunk in self.journal.rows:
            for example in chunk["examples"]:
                self.tally.add(Example("", *example))
        if self.journal.rows and not self.file.exists():  # The kill came after `finish`.
            self.finished.replace(self.file)
        self.file.touch()
        os.truncate(self.file, self.journal.rows[-1]["end"] if self.journal.rows else 0)

    @property
    def rows(self) -> int:
        """Those that were dealt with, whether kept or dropped."""
        return len(self.tally.keys) + self.tally.dropped.total()

    def extend(self, examples: Sequence[Example]) -> None:
        with self.file.open("ab") as file:
            file.write("".join(example.line for example in examples).encode())
            file.flush()
            os.fsync(file.fileno())
            end = file.tell()
        self.journal.rows.clear()  # The tally holds them in less memory.
        self.journal.extend([{"end": end, "examples": [example[1:] for example in examples]}])
        for example in examples:
            self.tally.add(example)

    def finish(self) -> None:
        self.file.replace(self.finished)
