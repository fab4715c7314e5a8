"""Running a study's steps on this machine, each as a process with a log of its own."""

import os
import subprocess
import time
from collections.abc import Sequence

from joblib import cpu_count

from secot.errors import Interrupted, UserError
from secot.progress import PROGRESS_FILE
from secot.stopping import STOP_AT_STEP, stop_requested
from secot.study.steps import Step
from secot.study.watch import Board


def run_here(steps: Sequence[Step], jobs: int) -> None:
    """A failed step holds back only the steps that need it."""
    threads = str(max(1, cpu_count() // jobs))
    limits = ("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
    environment = os.environ | (dict.fromkeys(limits, threads) if jobs > 1 else {})
    # Training takes longest, so it starts as early as it can.
    waiting = sorted(steps, key=lambda step: step.kind in ("eval", "probe"))
    undone, failed = set(steps), list[str]()
    stopped: Step | None = None
    to_stop = {step for step in steps if step.tries_resume}
    running: dict[Step, tuple[subprocess.Popen[bytes], float]] = {}
    try:
        with Board(len(steps)) as board:
            while running or any(undone.isdisjoint(step.needs) for step in waiting):
                for step in [step for step in waiting if undone.isdisjoint(step.needs)]:
                    # A step can outlive the study that started it; then we wait for it.
                    if len(running) < jobs and step.state != "running":
                        waiting.remove(step)
                        stop = {STOP_AT_STEP: "1"} if step.tries_resume else {}
                        resumes = step.tries_resume and step not in to_stop
                        running[step] = _start(step, environment | stop, resumes), time.monotonic()
                time.sleep(0.1)
                board.show({step: began for step, (_, began) in running.items()})
                for step, (process, began) in list(running.items()):
                    if process.poll() is None:
                        continue
                    del running[step]
                    step.file("progress").unlink(missing_ok=True)
                    if process.returncode and stop_requested():
                        stopped, waiting = step, []
                        continue
                    if process.returncode and step in to_stop:
                        to_stop.remove(step)
                        waiting.insert(0, step)
                        continue
                    if process.returncode:
                        failed.append(_failure(step, process.returncode))
                    else:
                        undone.remove(step)
                    board.end(step, time.monotonic() - began, failed=bool(process.returncode))
    finally:
        for step, (process, _) in running.items():
            process.terminate()
            process.wait()
            step.file("progress").unlink(missing_ok=True)
    if failed:
        raise UserError(failed[0])
    if stopped:
        raise Interrupted(f"stopped on request during {stopped.link}; the same command resumes")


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
