"""Progress inside one call of an engine, which can take minutes. A short call shows nothing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from secot.engines.tokens import Reply
from secot.progress import Progress, progress

_QUIET_SECONDS = 3


class Watch:
    def __init__(self, replies: int) -> None:
        self.replies, self.began = replies, time.monotonic()
        self.bar: Progress | None = None

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self.began >= _QUIET_SECONDS

    def tell(self, finished: int, **figures: float) -> None:
        self.bar = self.bar or progress("writing", self.replies, finished, " replies")
        self.bar.show(**figures)
        self.bar.update(finished - self.bar.done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.close()


@contextmanager
def watching(model: Any, replies: Sequence[Reply]) -> Iterator[None]:
    """Look at the replies after each forward pass of a transformers model."""

    def look(*_: object) -> None:
        if watch.is_due:
            longest = max(len(reply.tokens) for reply in replies)
            watch.tell(sum(reply.finished for reply in replies), longest=longest)

    with Watch(len(replies)) as watch, model.get_input_embeddings().register_forward_hook(look):
        yield
