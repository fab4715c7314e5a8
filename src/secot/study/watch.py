"""What a study says of its steps: while it runs them here, and for `--status`."""

import sys
import time
from collections.abc import Iterable, Mapping
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from secot import progress
from secot.errors import printable
from secot.progress import duration, read_progress
from secot.records.checkpoint import Checkpoint
from secot.records.rounds import Rounds
from secot.study.slurm import job_name
from secot.study.steps import Step

_REDRAW_SECONDS = 0.5


class Board:
    """The running steps. A terminal shows them in place, and a log gets lines now and then."""

    def __init__(self, total: int) -> None:
        self.total, self.ended = total, 0
        self.console = Console(stderr=True, highlight=False, force_terminal=sys.stderr.isatty())
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.shown_at = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_interactive:
            self.live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.live.stop()

    def show(self, began: Mapping[Step, float]) -> None:
        """`began` has the running steps, by `time.monotonic`."""
        now, in_place = time.monotonic(), self.console.is_interactive
        if now - self.shown_at < (_REDRAW_SECONDS if in_place else progress.LOG_SECONDS):
            return
        self.shown_at = now
        lines = [
            f"  {step.link} ({duration(now - start)}): "
            f"{read_progress(step.file('progress')) or 'running'}"
            for step, start in began.items()
        ]
        if in_place:
            lines.insert(0, f"{self.ended} of {self.total} steps have ended")
            self.live.update(Text(printable("\n".join(lines))), refresh=True)
        elif lines:
            self._print("\n".join(lines))

    def end(self, step: Step, seconds: float, failed: bool) -> None:
        self.ended += 1
        line = f"{step.link} {'failed after' if failed else 'took'} {duration(seconds)}"
        export = "" if failed else _export(step)
        self._print(f"[{self.ended}/{self.total}] {line}{': ' + export if export else ''}")

    def skip(self, step: Step) -> None:
        self.ended += 1
        self._print(f"[{self.ended}/{self.total}] {step.link} is skipped, as self-training stopped")

    def _print(self, text: str) -> None:
        self.console.print(Text(printable(text)), soft_wrap=True)


def print_status(steps: Iterable[Step], jobs: Mapping[str, tuple[str, str]]) -> None:
    """A line for each step. `jobs` are Slurm's: an id and a state, by name."""
    for step in steps:
        job = jobs.get(job_name(step))
        state = job[1] if job else step.state
        remarks = []
        if state == "running":  # A killed step leaves its file behind, so only then is it true.
            remarks.append(read_progress(step.file("progress")))
        if state == "complete":
            remarks.append(_export(step))
        elif state != "skipped" and step.file("log").exists():
            remarks.append(str(step.file("log")))
        label = f"{state} (job {job[0]})" if job else state
        print(printable("  ".join(filter(None, [f"{label:20} {step.link}", *remarks]))))


def _export(step: Step) -> str:
    """Which candidate a complete training step kept, or what a round found."""
    if step.kind == "round":
        rounds = Rounds.read(step.folder)
        found = f"the model that it began with has a score of {rounds.history[-1].score:.1%}"
        return (
            f"{rounds.stopped}; the best is round {rounds.best.number}" if rounds.stopped else found
        )
    if not (step.folder / Checkpoint.file_name).is_file():
        return ""
    checkpoint = Checkpoint.read(step.folder)
    kept = (point for point in checkpoint.validation if point.step == checkpoint.step)
    return next((f"step {point.step:,}, validation {point.rate:.1%}" for point in kept), "")
