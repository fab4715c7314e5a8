"""Many searches, saved by count and by time.

Results are saved a chunk at a time. The searches of a chunk advance together and end together,
which can take hours, so meanwhile the model's answers are saved every few minutes.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from secot.engines.base import Engine
from secot.engines.remembering import RememberingEngine
from secot.files import Journal, Row
from secot.progress import progress
from secot.stopping import stop_if_requested

T = TypeVar("T")


def resumably(
    engine: Engine,
    items: Sequence[T],
    work: Callable[[Engine, Sequence[T]], list[Row]],
    path: Path,
    chunk: int,
    save_minutes: float,
    label: str,
) -> list[Row]:
    """One row for each item. Those that the file at `path` already holds are not computed again."""
    journal = Journal(path)
    remembering = RememberingEngine(engine, path.with_suffix(".answers"), 60 * save_minutes)
    with progress(label, len(items), done=len(journal.rows)) as bar:
        while (done := len(journal.rows)) < len(items):
            # A torn chunk is redone whole, so that its batches equal an unbroken run's.
            start = done - done % chunk
            journal.extend(work(remembering, items[start : start + chunk])[done - start :])
            remembering.forget()
            bar.update(len(journal.rows) - done)
            if len(journal.rows) < len(items):
                stop_if_requested(f"{len(journal.rows):,} of {len(items):,} problems")
    remembering.forget()
    return journal.rows
