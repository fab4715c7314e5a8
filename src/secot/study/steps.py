"""A study as steps. Each is one secot command, in a folder named by a hash of all that decides it.

A changed setting therefore gives new folders to just the steps that it affects. Equal steps are
run once, and earlier results are never touched.
"""

import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from secot.data.build import DataSettings
from secot.errors import UserError
from secot.evaluation.run import EvalSettings
from secot.files import Row, file_hash, read_json, stable_hash
from secot.models.checkpoints import model_hash
from secot.reach.probe import ProbeSettings
from secot.records.folders import is_busy, is_held
from secot.records.origin import Origin
from secot.records.run_record import run_in
from secot.records.runs import RunSettings
from secot.reporting.page import ReportSettings
from secot.settings import find_config, merge, read_config
from secot.study import smoke
from secot.study.design import BASE, Design, Kind, Method, Resources, Sections
from secot.tasks import TASK_CODE, load_task, source_hashes
from secot.training.grpo import GrpoSettings
from secot.training.sft import SftSettings

MAX_CELLS = 10_000
_SETTINGS: dict[Kind, type[RunSettings]] = {
    "data": DataSettings,
    "sft": SftSettings,
    "grpo": GrpoSettings,
    "eval": EvalSettings,
    "probe": ProbeSettings,
    "report": ReportSettings,
}
SHELVES = {"data": "data", "sft": "models", "grpo": "models", "eval": "evals", "probe": "probes"}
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

    @property
    def trains(self) -> bool:
        return self.kind in ("sft", "grpo")

    @property
    def state(self) -> str:
        record = run_in(self.folder)
        if record and record.status == "complete":
            return "complete"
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

    def add(
        self, kind: Kind, words: Sequence[str], values: Row, needs: Sequence[Step] = ()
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
        return inputs | source_hashes(load_task(values["task"], values.get("task_options")))


_model_hash = cache(model_hash)


@dataclass(frozen=True)
class _Cell:
    """One task, model and seed."""

    schedule: Schedule
    task: str
    model: str
    seed: int

    def label(self, method: str) -> str:
        return f"{self.model} {method}" if len(self.schedule.design.models) > 1 else method

    def name(self, method: str, *more: str) -> list[str]:
        design = self.schedule.design
        task = [self.task] if len(design.tasks) > 1 else []
        seed = [f"seed{self.seed}"] if len(design.seeds) > 1 else []
        return [*task, self.label(method), *more, *seed]

    def values(self, kind: str, method: Method, test: Row | None = None) -> Row:
        values = merge(self._merged(kind, method), test or {})
        if self.schedule.design.smoke:
            values = smoke.capped(kind, values, self._grpo_problems(method))
        # What several methods share need not suit each of them. A method's own settings must.
        own = {} if self.schedule.design.smoke else getattr(method, kind) or {}
        shared = values.keys() - own.keys()
        return values | {"allow_unused": sorted({*shared, *values.get("allow_unused", [])})}

    def _grpo_problems(self, method: Method) -> int | None:
        """How many problems one batch of the method's rollouts takes."""
        if method.grpo is None:
            return None
        paths = {"model_name_or_path": "", "output_dir": ""}
        settings = GrpoSettings.of(self._merged("grpo", method) | paths, "grpo")
        processes = self.schedule.design.resources("grpo", True).processes
        batches, value = settings.batches(processes), settings.trainer_value
        micro_batches = value("steps_per_generation") or batches.accumulation
        rollouts = value("generation_batch_size") or batches.per_device * processes * micro_batches
        return math.ceil(rollouts / value("num_generations"))

    def _merged(self, kind: str, method: Method) -> Row:
        design = self.schedule.design
        task = design.tasks[self.task]
        values = self._sections(kind, method)
        recipe = read_config(str(values.pop("config"))) if "config" in values else {}
        recipe = {k: v for k, v in recipe.items() if k not in ("output_dir", "dataset_name")}
        origin = self._origin(method)
        shared: Row = {"task": task.task or self.task, "seed": self.seed}
        if kind != "sft":
            shared["task_options"] = origin.task_options
        return merge(recipe, shared, values)

    def _origin(self, method: Method, depth: int = 0) -> Origin:
        """A method changes the options of the one that it starts from, as a command would."""
        design = self.schedule.design
        task, earlier = design.tasks[self.task], design.methods.get(method.start or "")
        origin = Origin(task=task.task or self.task, task_options=task.task_options)
        if earlier and depth < len(design.methods):  # `checkpoint` refuses a circle.
            origin = self._origin(earlier, depth + 1)
        origin = origin.with_options(method.task_options)
        if not method.has_sft:
            return origin
        # A `data` section has the last word on what the model learns.
        learned = self._sections("data", method).get("task_options") or {}
        return origin.with_options({k: v for k, v in learned.items() if k in origin.task_options})

    def _sections(self, kind: str, method: Method) -> Row:
        design = self.schedule.design
        layers: list[Sections] = [
            design,
            design.tasks[self.task],
            design.models[self.model],
            method,
        ]
        return merge(*(getattr(layer, kind) or {} for layer in layers))

    def base(self, method: Method) -> str:
        path = self.schedule.design.models[self.model].path
        if path := path or self.values("sft", method).get("model_name_or_path"):
            return str(path)
        raise UserError(f"the study names no model: give models.{self.model}.path")

    def checkpoint(self, name: str, trail: Sequence[str] = ()) -> tuple[str, list[Step]]:
        """The model that a method ends with, and the step that makes it, if one does."""
        schedule, methods = self.schedule, self.schedule.design.methods
        if name not in methods or name in trail:
            problem = "leads in a circle" if name in trail else "is not a method"
            raise UserError(f"methods.{trail[-1]}.from: {name!r} {problem}")
        method = methods[name]
        model, needs = self.base(method), list[Step]()
        if method.start not in (None, BASE):
            model, needs = self.checkpoint(str(method.start), [*trail, name])
        if method.has_sft:
            data = self._data(name, trail)
            paths = {"model_name_or_path": model, "dataset_name": str(data.folder)}
            link = self.name(name) if method.grpo is None else self.name(name, "sft")
            needs = [schedule.add("sft", link, self.values("sft", method) | paths, [*needs, data])]
            model = str(needs[0].folder)
        paths = {"model_name_or_path": model}
        if method.probe is not None:
            values = self.values("probe", method) | {"model": model}
            probe = schedule.add("probe", self.name(name), values, needs)
            if all(step is not probe for _, step in schedule.results):
                schedule.results.append((self.label(name), probe))
            if method.grpo is not None:
                paths, needs = paths | {"plan": str(probe.folder)}, [*needs, probe]
        if method.grpo is not None:
            needs = [
                schedule.add("grpo", self.name(name), self.values("grpo", method) | paths, needs)
            ]
            model = str(needs[0].folder)
        return model, needs

    def _data(self, name: str, trail: Sequence[str]) -> Step:
        """A `proposer` that names a method stands for that method's checkpoint."""
        methods = self.schedule.design.methods
        values, needs = self.values("data", methods[name]), list[Step]()
        proposer = str(values.get("proposer") or "")
        if proposer in (*trail, name):
            raise UserError(f"methods.{name}.data.proposer: {proposer!r} leads in a circle")
        if proposer in methods:
            values["proposer"], needs = self.checkpoint(proposer, [*trail, name])
        return self.schedule.add("data", self.name(name), values, needs)

    def evaluations(self, name: str, method: Method) -> Iterator[tuple[str, Step]]:
        model, needs = self.checkpoint(name)
        tests = self.schedule.design.tasks[self.task].tests or {"": {}}
        at_steps = (
            [smoke.STEPS] if method.at_steps and self.schedule.design.smoke else method.at_steps
        )
        for (test, own), step in product(tests.items(), [0, *at_steps] if method.evaluate else []):
            values = self.values("eval", method, own)
            values["model"] = f"{model}/steps/{step}" if step else model
            if not needs and not EvalSettings.of({**values, "out": ""}, name).is_random:
                values["seed"] = self.schedule.design.seeds[0]  # Every seed would give the same.
            snapshot = [f"step{step}"] if step else []
            if test == next(iter(tests)):  # So that adding tests to a study keeps its links.
                self.schedule.add("eval", self.name(name, *snapshot), values, needs)
            link = self.name(name, *filter(None, [test]), *snapshot)
            yield self.label(name), self.schedule.add("eval", link, values, needs)


def schedule_study(design: Design, out: Path) -> Schedule:
    axes = (design.tasks, design.models, design.seeds, design.methods)
    if len(axes[0]) * len(axes[1]) * len(axes[2]) * len(axes[3]) > MAX_CELLS:
        raise UserError(f"a study may have at most {MAX_CELLS:,} cells")
    if len(set(design.seeds)) < len(design.seeds):
        raise UserError("seeds: a seed stands twice")
    schedule = Schedule(design, out.resolve())
    for task, model, seed, name in product(*axes):
        method = design.methods[name]
        if unknown := set(method.tasks or ()) - design.tasks.keys():
            raise UserError(f"methods.{name}.tasks: the study has no task {min(unknown)!r}")
        if method.tasks is None or task in method.tasks:
            schedule.results += _Cell(schedule, task, model, seed).evaluations(name, method)
    schedule.results = list(dict.fromkeys(schedule.results))
    if not (schedule.out / "steps").exists():  # A study that has begun must be able to go on.
        _refuse_settings_that_no_step_uses(schedule)
    if schedule.results:
        labels, steps = zip(*schedule.results, strict=True)
        report = {
            "title": design.title,
            "inputs": [str(step.folder) for step in steps],
            "labels": list(labels),
            "task": sorted({step.values["task"] for step in steps}),
        }
        schedule.add("report", [], report, steps)
    return schedule


def _refuse_settings_that_no_step_uses(schedule: Schedule) -> None:
    """A shared setting need not suit every method, but it must suit one."""
    design = schedule.design
    layers = [] if design.smoke else [design, *design.tasks.values(), *design.models.values()]
    for kind in Sections.model_fields:
        sections = [getattr(layer, kind) or {} for layer in layers]
        excused = {key for section in sections for key in section.get("allow_unused", [])}
        steps = [step.settings() for step in schedule.steps.values() if step.kind == kind]
        for key in {key for section in sections for key in section} - excused if steps else ():
            if all(key in settings.unused() for settings in steps):
                given = steps[0].model_copy(update={"allow_unused": []})
                try:
                    given.refuse_given(key, steps[0].unused()[key])
                except UserError as error:
                    raise UserError(f"{kind}.{error}") from None
