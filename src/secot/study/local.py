"""Running a study's steps on this machine, each as a process with a log of its own."""

import os
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from filelock import BaseFileLock, FileLock
from joblib import cpu_count

from secot.errors import Interrupted, UserError
from secot.progress import PROGRESS_FILE
from secot.records.folders import remove, skip_mark
from secot.stopping import STOP_AT_STEP, stop_requested
from secot.study.steps import Step
from secot.study.watch import Board


class _Attempt(NamedTuple):
    process: "subprocess.Popen[bytes]"
    began: float
    lock: BaseFileLock
    """It tells `--status` that the step runs, also before the step has claimed its folder."""


def run_here(steps: Sequence[Step], jobs: int) -> None:
    """A failed step holds back only the steps that need it."""
    queue = _Queue(steps, jobs)
    try:
        with Board(len(steps)) as board:
            while queue.running or queue.ready():
                queue.skip_needless(board)
                queue.start_some()
                time.sleep(0.1)
                board.show({step: attempt.began for step, attempt in queue.running.items()})
                queue.collect(board)
    finally:
        for step in list(queue.running):
            queue.end(step)
    if queue.failures:
        raise UserError(queue.failures[0])
    if stopped := queue.stopped:
        raise Interrupted(f"stopped on request during {stopped.link}; the same command resumes")


class _Queue:
    def __init__(self, steps: Sequence[Step], jobs: int) -> None:
        threads = str(max(1, cpu_count() // jobs))
        limits = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
        self.environment = os.environ | (dict.fromkeys(limits, threads) if jobs > 1 else {})
        self.jobs, self.undone = jobs, set(steps)
        # Training takes longest, so it starts as early as it can.
        self.waiting = sorted(steps, key=lambda step: step.kind in ("eval", "probe"))
        self.running: dict[Step, _Attempt] = {}
        self.to_stop = {step for step in steps if step.tries_resume}
        """Steps of a smoke test that have yet to be stopped once."""
        self.failures: list[str] = []
        self.stopped: Step | None = None

    def ready(self) -> list[Step]:
        return [step for step in self.waiting if self.undone.isdisjoint(step.needs)]

    def skip_needless(self, board: Board) -> None:
        while needless := [step for step in self.ready() if step.is_needless]:
            for step in needless:
                skip_mark(step.folder).touch()
                self.waiting.remove(step)
                self.undone.remove(step)
                board.skip(step)

    def start_some(self) -> None:
        for step in self.ready():
            # A step can outlive the study that started it; then we wait for it.
            if len(self.running) < self.jobs and step.state != "running":
                self.waiting.remove(step)
                stop = {STOP_AT_STEP: "1"} if step.tries_resume else {}
                resumes = step.tries_resume and step not in self.to_stop
                lock = FileLock(step.file("started"))
                lock.acquire()
                process = _start(step, self.environment | stop, resumes)
                self.running[step] = _Attempt(process, time.monotonic(), lock)

    def collect(self, board: Board) -> None:
        for step, (process, began, _) in list(self.running.items()):
            if (status := process.poll()) is None:
                continue
            self.end(step)
            if status and stop_requested():
                self.stopped, self.waiting = step, []
            elif status and step in self.to_stop:
                self.to_stop.remove(step)
                self.waiting.insert(0, step)
            else:
                if status:
                    self.failures.append(_failure(step, status))
                else:
                    self.undone.remove(step)
                board.end(step, time.monotonic() - began, failed=bool(status))

    def end(self, step: Step) -> None:
        process, _, lock = self.running.pop(step)
        process.terminate()
        process.wait()
        lock.release()
        remove(step.file("progress"), step.file("started"))


def _failure(step: Step, status: int) -> str:
    log = step.file("log")
    lines = log.read_text(errors="replace").strip().splitlines()
    if status < 0 or not lines:
        lines = [f"it was killed by signal {-status}" if status < 0 else f"status {status}"]
    cause = next((line for line in reversed(lines) if line.startswith("secot: ")), lines[-1])
    return f"{step.link} failed: {cause.removeprefix('secot: ')} (see {log})"


def _start(step: Step, environment: dict[str, str], keep_log: bool) -> "subprocess.Popen[bytes]":
    step.file("progress").unlink(missing_ok=True)  # A killed attempt's.
    environment = environment | {PROGRESS_FILE: str(step.file("progress"))}
    with step.file("log").open("ab" if keep_log else "wb") as log:
        return subprocess.Popen(
            step.command(), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )
