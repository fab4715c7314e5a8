"""A study file: a grid of tasks, models, methods and seeds.

    sft: {config: configs/sft/tiny.yaml}
    tasks: {gridworld: {}}
    methods:
      cot: {data: {trace: cot}}
      tot: {from: cot, eval: {method: tot}}

A step's settings are the study's section for it, then the task's, the model's and the method's.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, StringConstraints

from secot.errors import UserError
from secot.files import Row
from secot.settings import Settings, merge, read_config
from secot.study.smoke import SMOKE
from secot.training.costs import Sharding

Kind = Literal["data", "sft", "grpo", "eval", "probe", "round", "report"]
Name = Annotated[str, StringConstraints(pattern=r"^\w[\w .+@=,-]{0,79}$")]
BASE = "base"
"""The value of `from` that stands for the model before any training of ours."""


class Sections(Settings):
    data: Row | None = None
    sft: Row | None = None
    grpo: Row | None = None
    eval: Row | None = None
    probe: Row | None = None
    self_training: Row | None = None


class SelfTraining(Settings):
    """The keys of the section `self_training` that are not settings of `secot round`."""

    rounds: int = Field(default=8, ge=1, le=100)
    """At most."""
    sft: Row = Field(default={})
    """Changes to the SFT settings, for the rounds."""


class TaskEntry(Sections):
    task: str | None = None
    """By default, the entry's name."""
    task_options: Row = Field(default={})
    tests: dict[Name, Row] | None = None
    """Sets of problems, each as settings of `secot eval`. Every method answers all of them."""


class ModelEntry(Sections):
    path: str | None = None
    """A folder, a Hub model or `tiny`. By default, the one that the SFT settings name."""


class Method(Sections):
    start: str | None = Field(default=None, alias="from")
    """Another method, whose checkpoint this one begins with, or `base`."""
    tasks: list[str] | None = None
    """The tasks that it applies to (default: all)."""
    task_options: Row = Field(default={})
    """Changes to the task's."""
    at_steps: list[int] = Field(default=[])
    """Also evaluate these snapshots. Training must keep them: see keep_candidates."""
    evaluate: bool = True

    @property
    def has_sft(self) -> bool:
        return self.start is None or self.data is not None or self.sft is not None


class Resources(Settings):
    account: str | None = None
    partition: str | None = None
    time: str = Field(
        default="04:00:00", pattern=r"^((\d+-)?\d+(:\d+){0,2}|(?i:infinite|unlimited))$"
    )
    nodes: int = Field(default=1, ge=1)
    gpus: int = Field(default=0, ge=0)
    """Per node. Training runs one process on each."""
    gpu_gib: float = Field(default=80, gt=0)
    """Of one card. Only the dry run's prices use it."""
    cpus: int | None = Field(default=None, ge=1)
    memory: str | None = None
    accelerate: str = "configs/accelerate/ddp.yaml"
    """How several training processes work together."""
    warning_seconds: int | None = Field(default=None, ge=1, le=65535)
    """How long before its time limit a job saves and requeues (default: by the model's size)."""
    sbatch: list[str] = Field(default=[])
    """More arguments for sbatch, such as --qos=long."""

    @property
    def processes(self) -> int:
        """Of a training step."""
        return self.nodes * max(self.gpus, 1)

    @property
    def sharding(self) -> Sharding:
        config = read_config(self.accelerate) if self.processes > 1 else {}
        if config.get("distributed_type") == "DEEPSPEED":
            stage = (config.get("deepspeed_config") or {}).get("zero_stage")
            return "zero3" if stage == 3 else "zero2"
        return "fsdp2" if config.get("distributed_type") == "FSDP" else "ddp"

    @property
    def seconds(self) -> float:
        """The time limit. Slurm reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S, and 0 as none."""
        if self.time.isalpha():
            return math.inf
        days, _, clock = self.time.rpartition("-")
        parts = [int(part) for part in clock.split(":")]
        units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
        seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
        return 86400 * int(days or 0) + seconds or math.inf

    @property
    def memory_bytes(self) -> float | None:
        match = re.fullmatch(r"(\d+)([KMGT]?)B?", (self.memory or "").upper())
        return match and int(match[1]) * 1024 ** " KMGT".index(match[2] or "M")


class Design(Sections):
    title: str = "Study"
    seeds: list[int] = Field(default=[0], min_length=1)
    tasks: dict[Name, TaskEntry] = Field(min_length=1)
    models: dict[Name, ModelEntry] = Field(default={"model": ModelEntry()}, min_length=1)
    methods: dict[Name, Method] = Field(min_length=1)
    jobs: int = Field(default=1, ge=1)
    """Steps that run side by side without Slurm."""
    cluster: dict[str, Any] = Field(default={})
    """Resources. A key such as `sft` holds those that differ for that kind of step."""
    smoke: bool = False
    """Set by `--scale smoke`."""

    def resources(self, kind: Kind, needs_model: bool) -> Resources:
        kinds = get_args(Kind)
        shared = {key: value for key, value in self.cluster.items() if key not in kinds}
        if kind not in ("sft", "grpo"):
            gpus = Resources.of(shared, "cluster").gpus
            shared |= {"nodes": 1, "gpus": min(gpus, 1) if needs_model else 0}
        # A round has the engine of an evaluation, and so by default its resources.
        own = self.cluster.get(kind, self.cluster.get("eval", {}) if kind == "round" else {})
        if not isinstance(own, dict):
            raise UserError(f"cluster.{kind} must hold settings such as `time`")
        resources = Resources.of(shared | own, "cluster")
        if self.smoke and resources.seconds > 3600:  # A short job leaves the queue sooner.
            return resources.model_copy(update={"time": "01:00:00"})
        return resources


def read_design(file: Path, scale: str | None, changes: Row) -> Design:
    """Scales are laid over the file in turn, and then `changes`. Null removes an entry."""
    values = read_config(file)
    scales = values.pop("scales", {})
    if not isinstance(scales, dict) or not all(isinstance(s, dict) for s in scales.values()):
        raise UserError(f"{file}: each entry of scales must hold settings")
    scales[SMOKE] = {**scales.get(SMOKE, {}), "smoke": True}
    names = [name.strip() for name in scale.split(",")] if scale else []
    if unknown := [name for name in names if name not in scales]:
        raise UserError(f"{file} has no scale {unknown[0]!r}; it has {', '.join(scales)}")
    scaled = merge(*map(_by_name, (_with_defaults(values), *(scales[name] for name in names))))
    design = Design.of(
        _without_nulls(merge(scaled, _aimed_at(scaled, _by_name(changes)))), str(file)
    )
    if not design.smoke:
        return design
    return design.model_copy(
        update={"seeds": design.seeds[:1], "title": f"Smoke test: {design.title}"}
    )


def _aimed_at(values: Row, changes: Row) -> Row:
    """Changes whose names are the file's own, so that none adds an entry by mistake."""
    aimed = dict(changes)
    for shelf in ("tasks", "models", "methods", "tests"):
        if not (isinstance(values.get(shelf), dict) and isinstance(changes.get(shelf), dict)):
            continue
        entries, aimed[shelf] = values[shelf], {}
        for name, change in _whole_names(changes[shelf], entries):
            alike = [known for known in entries if _letters(known) == _letters(name)]
            if name not in entries and (alike or change is None):
                raise UserError(
                    f"{shelf} has no entry {name!r}; it has {', '.join(alike or entries)}"
                )
            both = isinstance(change, dict) and isinstance(entries.get(name), dict)
            aimed[shelf][name] = _aimed_at(entries[name], change) if both else change
    return aimed


def _whole_names(changes: Row, entries: Row, start: str = "") -> Iterator[tuple[str, Any]]:
    """A flag such as `--set.models.0.5B.path` arrives split at the dot of `0.5B` too."""
    for part, change in changes.items():
        name = f"{start}{part}"
        longer = [known for known in entries if _letters(known).startswith(_letters(f"{name}."))]
        if name not in entries and longer and isinstance(change, dict):
            yield from _whole_names(change, entries, f"{name}.")
        else:
            hyphenated = (
                known for known in entries if known.replace("-", "_") == name.replace("-", "_")
            )
            yield next(hyphenated, name) if start else name, change


def _letters(name: object) -> str:
    return re.sub("[-_ ]", "", str(name).lower())


def _by_name(values: Row) -> Row:
    """`tasks: [gridworld]` is short for `tasks: {gridworld: {}}`."""
    tasks = values.get("tasks")
    return (
        values | {"tasks": {str(name): {} for name in tasks}} if isinstance(tasks, list) else values
    )


def _without_nulls(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    return {key: _without_nulls(value) for key, value in values.items() if value is not None}


def _with_defaults(values: Any, parent: str = "") -> Any:
    """In the file itself, a bare `cot:` or `probe:` asks for that entry, with its defaults."""
    if not isinstance(values, dict):
        return values
    names = parent in ("tasks", "models", "methods", "tests")
    return {
        key: {}
        if value is None and (names or key in Sections.model_fields)
        else _with_defaults(value, "" if names else key)
        for key, value in values.items()
    }
