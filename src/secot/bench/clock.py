"""The clock that both sides are timed by.

With one thread on a CPU it is processor time, which other work on the machine hardly changes.
A GPU and several threads have wall time, since there the waiting is part of the cost.
"""

import os
import time
from contextlib import suppress
from typing import Literal

import psutil
import torch


def clock_name() -> Literal["processor", "wall"]:
    return "wall" if torch.cuda.is_available() or torch.get_num_threads() > 1 else "processor"


def now() -> float:
    """In seconds. It waits for the work that is queued on a GPU."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() if clock_name() == "wall" else _processor_seconds()


def _processor_seconds() -> float:
    """Of this process and all its descendants, living or ended."""
    ended = os.times()
    seconds = time.process_time() + ended.children_user + ended.children_system
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds
