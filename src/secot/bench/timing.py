"""Timing two sides in turns."""

import gc
import operator
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch

from secot.files import Row

Side = Callable[[], Callable[[], Any]]
"""It sets the work up, untimed, and returns the call to time."""

_ENOUGH_SECONDS = 8


@dataclass
class Case:
    case: str
    size: int
    target: float | None
    ours: Side
    peers: Mapping[str, Side]
    """The fastest is the one that counts."""
    agree: Callable[[Any, Any], bool] | None = operator.eq
    facts: Row = field(default_factory=dict)
    """More for the row. It is read once the sides have run."""


class Timed(NamedTuple):
    """The result of work that warms up, and then times itself."""

    seconds: float
    result: Any


class _Turn(NamedTuple):
    seconds: float
    mebibytes: float
    result: Any
    warm: bool


def _turn(side: Side) -> _Turn:
    if torch.cuda.is_available():
        gc.collect()  # The last turn's model may still hold the GPU.
    work = side()
    gc.collect()
    process, done, on_gpu = psutil.Process(), threading.Event(), torch.cuda.is_available()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    done.set()
    peak = torch.cuda.max_memory_allocated() if on_gpu else max(resident)
    if isinstance(result, Timed):
        return _Turn(result.seconds, peak / 2**20, result.result, warm=True)
    return _Turn(seconds, peak / 2**20, result, warm=False)


def measure(case: Case, repeats: int) -> Row:
    """A first turn warms each side up, and picks the peer. A long or warm one counts."""
    first = _turn(case.ours)
    trials = {name: _turn(side) for name, side in case.peers.items()}
    peer = min(trials, key=lambda name: trials[name].seconds)
    counts = first.warm or first.seconds + trials[peer].seconds > _ENOUGH_SECONDS
    pairs = [(first, trials[peer])] if counts else []
    while len(pairs) < repeats and (
        len(pairs) < 2 or sum(a[0] + b[0] for a, b in pairs) < _ENOUGH_SECONDS
    ):
        pairs.append((_turn(case.ours), _turn(case.peers[peer])))
    ratios = [theirs.seconds / ours.seconds for ours, theirs in pairs]
    row: Row = {"case": case.case, "size": case.size, "peer": peer, "target": case.target}
    row |= {
        "ratio": median(ratios),
        "ratio_low": min(ratios),
        "ratio_high": max(ratios),
        "turns": len(pairs),
    }
    for label, turns in zip(("our", "peer"), zip(*pairs, strict=True), strict=True):
        row[f"{label}_seconds"] = median(turn.seconds for turn in turns)
        row[f"{label}_peak_mib"] = round(max(turn.mebibytes for turn in turns))
    row["first_turn_seconds"] = {name: trial.seconds for name, trial in trials.items()}
    return (
        row
        | case.facts
        | {"agree": case.agree and bool(case.agree(first.result, trials[peer].result))}
    )


def profile(case: Case) -> dict[str, float]:
    """The shares of our side's time that its costliest torch operators take."""
    work = case.ours()
    with torch.profiler.profile() as profiler:
        start = time.perf_counter()
        work()
        total = (time.perf_counter() - start) * 1e6
    shares = {
        e.key: max(e.self_cpu_time_total, e.self_device_time_total) / total
        for e in profiler.key_averages()
    }
    shares["outside torch"] = max(0, 1 - sum(shares.values()))
    return {key: round(shares[key], 2) for key in sorted(shares, key=lambda key: -shares[key])[:5]}
