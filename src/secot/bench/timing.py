"""Timing two sides in turns."""

import gc
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing import get_context
from statistics import median
from typing import Any, NamedTuple

import psutil
import torch

from secot.bench.clock import clock_name, now
from secot.bench.profiles import operator_shares, sampled
from secot.files import Row

_ENOUGH_SECONDS = 8


class Outcome(NamedTuple):
    found: Any
    """What the two sides should have in common."""
    success: float | None = None
    """The share of the model's answers that are right."""
    seconds: float | None = None
    """Given by work that warms up, and then times itself."""


Side = Callable[[], Callable[[], Outcome]]
"""It sets the work up, untimed, and returns the call to time."""


@dataclass
class Apart:
    """A side that takes each turn in a new process."""

    side: Side

    def __call__(self) -> Callable[[], Outcome]:
        return self.side()


def found_the_same(ours: Outcome, theirs: Outcome) -> bool:
    return ours.found == theirs.found


def within_error(draws: int, one: float, other: float) -> bool:
    """Two rates of so many draws each, within three standard errors."""
    pooled = (draws * (one + other) + 1) / (2 * draws + 2)
    return abs(one - other) < 3 * math.sqrt(2 * pooled * (1 - pooled) / draws)


def rates_agree(draws: int, ours: Outcome, theirs: Outcome) -> bool:
    return within_error(draws, ours.success or 0, theirs.success or 0)


@dataclass
class Case:
    case: str
    size: int
    target: float | None
    ours: Side
    peers: Mapping[str, Side]
    """The fastest is the one that counts."""
    agree: Callable[[Outcome, Outcome], bool] | None = found_the_same
    facts: Row = field(default_factory=dict)
    """More for the row. It is read once the sides have run."""


class _Turn(NamedTuple):
    seconds: float
    mebibytes: float
    outcome: Outcome
    profile: dict[str, float]


def _turn(side: Side, profiled: bool = False) -> _Turn:
    if isinstance(side, Apart):
        with ProcessPoolExecutor(1, get_context("spawn")) as child:
            return child.submit(_turn, side.side, profiled).result()
    gc.collect()  # The last turn's model may still hold its memory.
    work = side()
    gc.collect()
    process, done, on_gpu = psutil.Process(), threading.Event(), torch.cuda.is_available()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.1):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    profile: dict[str, float] = {}
    start = now()
    with sampled(profile) if profiled and not on_gpu else nullcontext():
        outcome = work()
    seconds = now() - start
    done.set()
    peak = torch.cuda.max_memory_allocated() if on_gpu else max(resident)
    return _Turn(outcome.seconds or seconds, peak / 2**20, outcome, profile)


def measure(case: Case, repeats: int, profiled: bool = False) -> Row:
    """A first turn warms each side up, and picks the peer. A long or warm one counts."""
    first = _turn(case.ours, profiled)
    trials = {name: _turn(side) for name, side in case.peers.items()}
    peer = min(trials, key=lambda name: trials[name].seconds)
    is_warm = first.outcome.seconds is not None
    counts = is_warm or first.seconds + trials[peer].seconds > _ENOUGH_SECONDS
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
    outcomes = first.outcome, trials[peer].outcome
    row |= {"clock": clock_name(), "success": outcomes[0].success}
    row |= {"peer_success": outcomes[1].success, "agree": case.agree and case.agree(*outcomes)}
    if profiled and row["ratio"] < (case.target or 0):
        on_gpu = torch.cuda.is_available()
        row["profile"] = operator_shares(case.ours()) if on_gpu else first.profile
    return row | case.facts
