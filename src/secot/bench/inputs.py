"""The data and models that the benchmarks share, each made once and outside any timing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from secot.bench.fine_tuning import default_cache, default_model, fine_tuned
from secot.bench.run import BenchSettings
from secot.data.build import DataSettings, build_data
from secot.evaluation.room import solver_draft
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup
from secot.files import Row, stable_hash
from secot.models.devices import has_gpu
from secot.models.provenance import read_checkpoint
from secot.tasks import grade
from secot.tasks.base import Message
from secot.traces.format import Trace


@dataclass
class Exam:
    """A checkpoint, and problems that it was not trained on."""

    settings: EvalSettings
    setup: Setup

    def but(self, **changes: Any) -> "Exam":
        return Exam(self.settings.model_copy(update=changes), self.setup)

    @property
    def model(self) -> str:
        return self.settings.model

    @property
    def problems(self) -> list[Any]:
        return [item.problem for item in self.setup.items]

    @property
    def size(self) -> int:
        return len(self.setup.items)

    @property
    def max_tokens(self) -> int:
        return self.settings.budget(self.setup.trace_format.tree_mode)

    @property
    def chats(self) -> list[list[Message]]:
        return [self.setup.task.prompt(problem) for problem in self.problems]

    @property
    def facts(self) -> Row:
        return model_facts(self.model)

    def solves(self, number: int, text: str) -> bool:
        return grade(self.setup.task, self.setup.items[number].problem, text).failure is None


def model_facts(model: str) -> Row:
    """A model is pretrained unless secot began it from nothing."""
    checkpoint = read_checkpoint(model)
    return {"model": model, "pretrained": not (checkpoint and checkpoint.origin.from_scratch)}


@dataclass
class Inputs:
    folder: Path
    settings: BenchSettings

    def fresh(self) -> Path:
        return self.folder / f"scratch-{uuid4().hex}"

    def size(self, on_cpu: int, on_gpu: int) -> int:
        return self.settings.count or (on_gpu if has_gpu() else on_cpu)

    def data(self, **options: Any) -> Path:
        out = self.folder / f"data-{stable_hash(options)}"
        if not out.exists():
            build_data(DataSettings(task="gridworld", out=out, workers=1, **options))
        return out

    @property
    def base(self) -> str:
        return self.settings.model or default_model()

    def checkpoint(self, *traces: Trace) -> str | None:
        """A model that writes one of these formats. None if the user's writes another.

        One that secot has not taught Gridworld is fine-tuned on the first.
        """
        record = read_checkpoint(self.base)
        if record and record.origin.is_for("gridworld") and record.origin.format:
            return self.base if record.origin.format.trace in traces else None
        return fine_tuned(self.base, traces[0], self.settings.cache or default_cache())

    def exam(self, model: str, size: int) -> Exam:
        """A reply may be twice as long as the solver's longest, so that a loop costs little."""
        source = {"problems": self.settings.problems} if self.settings.problems else {}
        values = {"model": model, "count": size, "out": self.folder, "block_tokens": 64}
        settings = EvalSettings.of(values | source)
        setup = Setup.of(settings, ["test"], 0)
        longest = max(
            len(solver_draft(setup.codec, setup.task, item.problem, setup.trace_format))
            for item in setup.items
        )
        return Exam(settings, setup).but(max_new_tokens=2 * longest)
