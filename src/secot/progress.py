"""A progress bar with a rate, which stays readable in a job's log file."""

import sys
from typing import Any

from tqdm import tqdm


def progress(label: str, total: int | None, done: int = 0, unit: str = " problems") -> Any:
    pause = 0.2 if sys.stderr.isatty() else 30
    return tqdm(desc=label, total=total, initial=done, unit=unit, mininterval=pause, delay=1)
