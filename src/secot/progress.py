"""How far a piece of work is: a bar in a terminal, whole lines in a log, and a file for watchers.

A study names a file in `SECOT_PROGRESS_FILE`, beside the step's folder and so no part of its
result. The step keeps it fresh, and deletes it when the work ends. The study reads it, from this
machine or from a login node.
"""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from tqdm import tqdm

PROGRESS_FILE = "SECOT_PROGRESS_FILE"
LOG_SECONDS = 30
"""Between two lines about one piece of work, where there is no terminal."""
_FILE_SECONDS, _STALE_SECONDS = 1, 120
_SPEAKS = os.environ.get("RANK", "0") == "0"
"""Of several ranks, only the first reports. Validation hides the variable, so it is read now."""

_open: list["Progress"] = []
"""The work in hand, outermost first."""


class Progress:
    def __init__(self, label: str, total: int | None, done: int, unit: str) -> None:
        self.label, self.total, self.done, self.unit = label, total, done, unit
        self.figures: dict[str, str] = {}
        self._done_at_first = done
        self._began = self._updated = self._logged = self._published = time.monotonic()
        self._has_logged = False
        self._bar = None
        if _SPEAKS and sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, delay=1)
        _open.append(self)
        _publish()

    def update(self, count: int = 1) -> None:
        self.done += count
        now = self._updated = time.monotonic()
        if self._bar is not None:
            self._bar.update(count)
        elif _SPEAKS and now - self._logged >= LOG_SECONDS:
            self._log()
        if now - self._published >= _FILE_SECONDS or self.done == self.total:
            self._published = now
            _publish()

    def show(self, **figures: float) -> None:
        """Figures to stand beside the count, such as the loss."""
        is_first = bool(figures) and not self.figures
        self.figures |= {
            name: f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
            for name, value in figures.items()
        }
        if self._bar is not None:
            self._bar.set_postfix(self.figures, refresh=False)
        if is_first:
            _publish()

    def __str__(self) -> str:
        """As in `train 420/1,500 steps, loss 0.123, 4 min left`."""
        count = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        parts = [f"{self.label} {count}{self.unit}"]
        parts += [f"{name} {value}" for name, value in self.figures.items()]
        if self.total and self._done_at_first < self.done < self.total:
            each = (self._updated - self._began) / (self.done - self._done_at_first)
            parts.append(f"{duration(each * (self.total - self.done))} left")
        return ", ".join(parts)

    def _log(self) -> None:
        print(self, file=sys.stderr, flush=True)
        self._logged, self._has_logged = time.monotonic(), True

    def close(self) -> None:
        if self not in _open:
            return
        if self._bar is not None:
            self._bar.close()
        elif self._has_logged and self._updated > self._logged:
            self._log()
        _open.remove(self)
        _publish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def progress(label: str, total: int | None, done: int = 0, unit: str = " problems") -> Progress:
    return Progress(label, total, done, unit)


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _publish() -> None:
    if not (_SPEAKS and os.environ.get(PROGRESS_FILE)):
        return
    path = Path(os.environ[PROGRESS_FILE])
    with suppress(OSError):  # No run should end because its progress could not be told.
        if _open:
            draft = path.with_name(f".{path.name}.draft")
            draft.write_text(json.dumps({"time": time.time(), "work": list(map(str, _open))}))
            draft.replace(path)
        else:
            path.unlink(missing_ok=True)


def read_progress(path: Path) -> str:
    """What a running step last said. It is empty while the step loads, or between its phases."""
    try:
        said = json.loads(path.read_text())
    except (OSError, ValueError):
        return ""
    age = time.time() - said["time"]
    return "; ".join(said["work"]) + (f" ({duration(age)} ago)" if age > _STALE_SECONDS else "")
