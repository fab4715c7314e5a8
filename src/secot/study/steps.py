"""A study as steps. Each is one secot command, in a folder named by a hash of all that decides it.

A changed setting therefore gives new folders to just the steps that it affects. Equal steps are
run once, and earlier results are never touched.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from secot.data.build import DataSettings
from secot.errors import UserError
from secot.evaluation.run import EvalSettings
from secot.files import Row, file_hash, read_json, stable_hash
from secot.models.checkpoints import model_hash
from secot.reach.probe import ProbeSettings
from secot.records.data_card import DataCard
from secot.records.folders import is_busy, is_held, skip_mark
from secot.records.rounds import BEST
from secot.records.run_record import run_in
from secot.records.runs import RunSettings
from secot.reporting.page import ReportSettings
from secot.self_training.settings import RoundSettings
from secot.settings import find_config
from secot.study.design import Design, Kind, Resources
from secot.tasks import TASK_CODE, load_task, source_hashes
from secot.training.grpo import GrpoSettings
from secot.training.sft import SftSettings

_SETTINGS: dict[Kind, type[RunSettings]] = {
    "data": DataSettings,
    "sft": SftSettings,
    "grpo": GrpoSettings,
    "eval": EvalSettings,
    "probe": ProbeSettings,
    "round": RoundSettings,
    "report": ReportSettings,
}
SHELVES = {
    "data": "data",
    "sft": "models",
    "grpo": "models",
    "eval": "evals",
    "probe": "probes",
    "round": "rounds",
}
"""Where the links with readable names stand."""


@dataclass(eq=False)
class Step:
    kind: Kind
    link: str
    folder: Path
    values: Row
    needs: Sequence["Step"]
    resources: Resources
    tries_resume: bool = False
    """It is stopped after its first training step, and started again."""
    part_of: "Step | None" = None
    """A round of self-training. If that writes no data set, this step is skipped."""

    @property
    def trains(self) -> bool:
        return self.kind in ("sft", "grpo")

    @property
    def condition(self) -> Path | None:
        """A file that must exist, once the steps that it needs are done, or it is skipped."""
        return self.part_of.folder / DataCard.file_name if self.part_of else None

    @property
    def is_needless(self) -> bool:
        return bool(self.condition and not self.condition.exists())

    @property
    def is_done(self) -> bool:
        return self.state in ("complete", "skipped")

    @property
    def state(self) -> str:
        record = run_in(self.folder)
        if record and record.status == "complete":
            return "complete"
        if (
            self.is_needless
            and skip_mark(self.folder).exists()
            and self.part_of
            and self.part_of.is_done
        ):
            return "skipped"
        if is_busy(self.folder) or is_held(self.file("started")):
            return "running"
        if record:
            return "unfinished"
        return "failed" if self.file("log").exists() else "to do"

    def file(self, suffix: str) -> Path:
        """Its settings, log or job script, beside its folder."""
        return self.folder.with_suffix(f".{suffix}")

    def settings(self) -> Any:
        return _SETTINGS[self.kind].of(self.values, self.link)

    def command(self, *launcher_options: str) -> list[str]:
        own = ["-m", "secot", self.kind, "--config", str(self.file("yaml"))]
        nodes, processes = self.resources.nodes, self.resources.processes
        if not self.trains or processes == 1:
            return [sys.executable, *own]
        return [
            *(sys.executable, "-m", "accelerate.commands.launch"),
            *("--config_file", str(find_config(self.resources.accelerate).resolve())),
            *("--num_machines", str(nodes), "--num_processes", str(processes)),
            *launcher_options,
            *own,
        ]


@dataclass
class Schedule:
    design: Design
    out: Path
    steps: dict[Path, Step] = field(default_factory=dict)
    """Each after those that it needs."""
    links: dict[str, Step] = field(default_factory=dict)
    results: list[tuple[str, Step]] = field(default_factory=list)
    """What the report shows, with labels."""

    code_stamps: dict[Path, str] = field(default_factory=dict)
    """Files to write beside steps of 0.1.0, each with the hash of the task's code."""
    _owners: dict[str, Sequence[str]] = field(default_factory=dict)

    def link_for(self, kind: Kind, words: Sequence[str]) -> str:
        """Other words never get the same link, even if they differ only in spaces or in case."""
        if kind not in SHELVES:
            return kind
        plain = f"{SHELVES[kind]}/{'_'.join(words).replace(' ', '_')}"
        candidates = chain([plain], (f"{plain}_{number}" for number in count(2)))
        return next(c for c in candidates if self._owners.setdefault(c.lower(), words) == words)

    def target(self, link: str) -> Path:
        """Among the models, the last round of self-training stands for the one that it chose."""
        step = self.links[link]
        is_choice = step.kind == "round" and Path(link).parent.name == SHELVES["sft"]
        return step.folder / BEST if is_choice else step.folder

    def add(
        self,
        kind: Kind,
        words: Sequence[str],
        values: Row,
        needs: Sequence[Step] = (),
        part_of: Step | None = None,
    ) -> Step:
        link = self.link_for(kind, words)
        target = "output_dir" if kind in ("sft", "grpo") else "out"
        if given := values.keys() & {"out", "output_dir", "overwrite"}:
            raise UserError(f"{link}: the study decides {min(given)}; leave it out")
        settings = _SETTINGS[kind].of({**values, target: self.out}, link)
        resources = self.design.resources(
            kind, kind != "report" and bool(kind != "data" or values.get("proposer"))
        )
        try:
            inputs = self._inputs(values) if kind != "report" else [s.folder.name for s in needs]
        except UserError as error:
            raise UserError(f"{link}: {error}") from None
        processes = resources.processes if target == "output_dir" else 1
        folder = self._folder(kind, settings, inputs, processes)
        step = Step(kind, link, folder, {**values, target: str(folder)}, needs, resources)
        step.tries_resume = self.design.smoke and step.trains
        step.part_of = part_of
        self.links[link] = self.steps.setdefault(folder, step)
        return self.links[link]

    def _folder(self, kind: Kind, settings: RunSettings, inputs: Any, processes: int) -> Path:
        def named_by(values: Row, hashes: Any) -> Path:
            return self.out / "steps" / f"{kind}-{stable_hash(values, hashes, processes):016x}"

        values = settings.deciding_values(with_defaults=False)
        # 0.1.0 hashed a trainer's settings as they were written, such as 2e-5 as text, and left
        # a task's code out. Its folder stands for the code with which this release first meets it.
        as_written = {k: v for k, v in (settings.model_extra or {}).items() if k in values}
        code = inputs.get(TASK_CODE, "") if kind != "report" else ""
        old_inputs = {k: v for k, v in inputs.items() if k != TASK_CODE} if code else inputs
        earlier = named_by(values | as_written, old_inputs)
        stamp = earlier.with_suffix(".code")
        if not earlier.exists() or (stamp.exists() and read_json(stamp) != code):
            return named_by(values, inputs)
        if code:
            self.code_stamps[stamp] = code
        return earlier

    def _inputs(self, values: Row) -> Row:
        inputs: Row = {}
        for key in (
            "model",
            "model_name_or_path",
            "proposer",
            "dataset_name",
            "plan",
            "problems",
            "traces",
        ):
            if not values.get(key):
                continue
            path = Path(os.path.expanduser(values[key]))
            if path.is_relative_to(self.out / "steps"):
                inputs[key] = str(path.relative_to(self.out))
            elif key in ("dataset_name", "plan") and path.is_dir():
                inputs[key] = [file_hash(file) for file in sorted(path.glob("*.jsonl"))]
            elif key in ("dataset_name", "plan", "problems", "traces"):
                inputs[key] = file_hash(path)
            else:
                inputs[key] = _model_hash(str(path)) if path.is_dir() else values[key]
        if earlier := values.get("earlier"):
            inputs["earlier"] = [Path(folder).name for folder in earlier]
        if files := values.get("held_out"):
            inputs["held_out"] = [file_hash(Path(os.path.expanduser(file))) for file in files]
        draws = not is_only_from_files(values)
        return inputs | source_hashes(load_task(values["task"], values.get("task_options")), draws)


def is_only_from_files(values: Row) -> bool:
    """Whether a step with these settings draws none of the task's own problems."""
    draws = values.get("splits") or any(dict(values.get("sizes") or {}).values())
    return any(values.get(key) for key in ("problems", "traces", "dataset_name")) and not draws


_model_hash = cache(model_hash)
