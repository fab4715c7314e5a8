"""Where a side's time goes: the five largest shares, by Python function or by a GPU's operator."""

import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

_INTERVAL = 0.01
_DISPATCHERS = ("torch/_ops.py", "torch/nn/modules/module.py", "torch/nn/functional.py")
"""Time in these files counts for their caller."""


def _largest(seconds: Mapping[str, float], total: float) -> dict[str, float]:
    names = sorted(seconds, key=lambda name: -seconds[name])[:5]
    return {name: round(seconds[name] / total, 2) for name in names}


@contextmanager
def sampled(shares: dict[str, float]) -> Iterator[None]:
    """Fill `shares` for the block. Sampling costs so little that a timed turn can carry it."""
    seconds: dict[str, float] = defaultdict(float)
    last = time.process_time()

    def note(_: int, frame: FrameType | None) -> None:
        nonlocal last
        while frame and frame.f_code.co_filename.endswith(_DISPATCHERS):
            frame = frame.f_back
        # Python hears of a signal only once an operator has returned, however long that takes.
        before, last = last, time.process_time()
        seconds[frame.f_code.co_qualname if frame else "unknown"] += last - before

    earlier = signal.signal(signal.SIGPROF, note)
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    shares |= _largest(seconds, sum(seconds.values()))


def operator_shares(work: Callable[[], Any]) -> dict[str, float]:
    """For a GPU, whose work Python does not wait for."""
    with torch.profiler.profile() as profiler:
        start = time.perf_counter()
        work()
        total = (time.perf_counter() - start) * 1e6
    times = {
        event.key: max(event.self_cpu_time_total, event.self_device_time_total)
        for event in profiler.key_averages()
    }
    times["outside torch"] = max(0, total - sum(times.values()))
    return _largest(times, total)
