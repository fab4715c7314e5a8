"""`secot study` and `secot demo`: many runs and their report, resumable."""

import os
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import Field, model_validator

from secot.errors import UserError, require
from secot.files import Row, atomic, write_json
from secot.models.checkpoints import config_file
from secot.records.folders import exclusive
from secot.records.run_record import RunRecord, run_in
from secot.records.runs import begin_run
from secot.reporting.page import print_findings, read_findings
from secot.settings import Settings, merge, read_config
from secot.study import slurm
from secot.study.cell import schedule_study
from secot.study.design import read_design
from secot.study.local import run_here
from secot.study.preview import preview, print_preview
from secot.study.pricing import Pricer
from secot.study.steps import SHELVES, Schedule, Step
from secot.study.watch import print_status

_DEMO = Path(__file__).parents[1] / "configs/studies/demo.yaml"


class StudySettings(Settings):
    """Run a study. The same command resumes it, and redoes only what a changed setting affects."""

    file: Path
    """A study file, or a shipped one such as configs/studies/main.yaml."""
    out: Path | None = None
    """The folder to write (default: runs/ and the file's name)."""
    scale: str | None = None
    """One of the file's scales, such as small; smoke, which every study has; or both: gpu,smoke."""
    changes: dict[str, Any] = Field(default={}, alias="set")
    """Changes to the file, as in --set.eval.engine vllm."""
    cluster: Path | None = None
    """A file with your account, partition and resources."""
    slurm: bool = False
    """Submit the steps as dependent jobs."""
    dry_run: bool = False
    """Check every step's settings and model, and show what would run and what it would cost."""
    as_json: bool = Field(default=False, alias="json")
    """Print the dry run as JSON."""
    status: bool = False
    """Show how far each step is, with a running one's loss or reward and time left."""

    positional = "file"

    @model_validator(mode="after")
    def _json_is_for_dry_runs(self) -> Self:
        if self.as_json and (self.status or not self.dry_run):
            raise ValueError("json goes with --dry-run alone")
        return self


class DemoSettings(Settings):
    """Train a tiny Gridworld model per method, and report how far each extrapolates."""

    out: Path
    """The folder to write."""
    problems: Path | None = None
    """Worlds to test on, in place of our own three families."""
    seed: int = 0
    changes: dict[str, Any] = Field(default={}, alias="set")
    """Changes to configs/studies/demo.yaml, as in --set.sft.max_steps 100."""


def run_demo(settings: DemoSettings) -> Path:
    """Return the folder of the study."""
    values = {"file": _DEMO, "out": settings.out, "set": demo_changes(settings)}
    return run_study(StudySettings.of(values))


def demo_changes(settings: DemoSettings) -> Row:
    """Each method has its own recipe, and a change to a whole section overrides them all."""
    changes: Row = {"seeds": [settings.seed]}
    if settings.problems:
        changes["tasks"] = {"gridworld": {"tests": None}}
        changes["eval"] = {"problems": str(settings.problems), "sizes": {"test": 0}}
    changes = merge(changes, settings.changes)
    sections = {key: changes[key] for key in ("data", "sft", "eval") if key in changes}
    return merge({"methods": dict.fromkeys(read_config(_DEMO)["methods"], sections)}, changes)


def run_study(settings: StudySettings) -> Path:
    """Run or submit the steps that are not complete, and return the folder of the study."""
    cluster = {"cluster": read_config(settings.cluster)} if settings.cluster else {}
    design = read_design(settings.file, settings.scale, merge(cluster, settings.changes))
    name = "-".join(filter(None, [settings.file.stem, *(settings.scale or "").split(",")]))
    out = settings.out or Path("runs", name)
    schedule = schedule_study(design, out)
    if settings.status:
        _print_status(schedule, settings.slurm)
        return out
    undone = [step for step in schedule.steps.values() if not step.is_done]
    _check(undone, settings)
    pricer = Pricer(list(schedule.steps.values()))
    if settings.dry_run:
        prices = {step: pricer.price(step) for step in undone}
        print_preview(preview(schedule, prices, settings.slurm), settings.as_json)
        return out
    warnings = {
        step: slurm.warning_seconds(step, pricer.price(step).stop_seconds if step.trains else 0)
        for step in (undone if settings.slurm else ())
    }
    results = [(label, f"steps/{step.folder.name}") for label, step in schedule.results]
    earlier = run_in(out)
    if undone or not earlier or not _is_laid_out(schedule, earlier, results):
        _run_steps(schedule, undone, results, warnings if settings.slurm else None)
    if schedule.results and not (settings.slurm and undone):
        print_findings(read_findings(out / "report"))
    return out


def _is_laid_out(schedule: Schedule, earlier: RunRecord, results: list[tuple[str, str]]) -> bool:
    """Then a finished study writes nothing, and can be printed from a read-only disk."""
    links = all(
        (schedule.out / n).resolve() == schedule.target(n).resolve() for n in schedule.links
    )
    return links and (earlier.command, earlier.status, earlier.results) == (
        "study",
        "complete",
        results,
    )


def _run_steps(
    schedule: Schedule,
    undone: Sequence[Step],
    results: list[tuple[str, str]],
    slurm_warnings: dict[Step, int] | None,
) -> None:
    with exclusive(schedule.out, "study"):
        run = begin_run(schedule.out, "study", schedule.design, {})
        run.note(results=results)
        _lay_out(schedule, undone)
        if slurm_warnings:
            slurm.submit(slurm_warnings)
            run.note(status="submitted")
            return
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the steps end too.
        run_here(undone, schedule.design.jobs)
        run.note(status="complete")


def _check(steps: Sequence[Step], settings: StudySettings) -> None:
    """What can be known of a step before those that it needs have run."""
    for step in steps:
        own = step.settings()
        try:
            if not run_in(step.folder):
                own.refuse_unused()
            if step.trains:
                resources = step.resources
                sharded, per_node = resources.sharding != "ddp", max(resources.gpus, 1)
                own.check_trainer_options(resources.processes, sharded, per_node)
                if own.trainer_value("use_vllm") and not settings.dry_run:
                    require("vllm", "vllm")
            is_served = getattr(own, "engine", None) == "chat"
            for key in () if is_served else ("model", "model_name_or_path", "proposer"):
                model = getattr(own, key, None)
                ours = model and any(Path(model).is_relative_to(s.folder) for s in step.needs)
                if model and not ours and (not step.trains or own.start.has_weights):
                    config_file(model)
            if step.resources.nodes > 1 and not (settings.slurm or settings.dry_run):
                raise UserError("several nodes need --slurm")
        except UserError as error:
            raise UserError(f"{step.link}: {error}") from None


def _lay_out(schedule: Schedule, undone: Sequence[Step]) -> None:
    (schedule.out / "steps").mkdir(exist_ok=True)
    for stamp, code in schedule.code_stamps.items():
        write_json(stamp, code)
    for step in undone:
        with atomic(step.file("yaml")) as file:
            yaml.safe_dump(step.values, file)
    shelved = (path for shelf in SHELVES.values() for path in schedule.out.glob(f"{shelf}/*"))
    for path in (schedule.out / "report", *shelved):
        if path.is_symlink():
            path.unlink()
    for name in schedule.links:
        link = schedule.out / name
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(os.path.relpath(schedule.target(name), link.parent))


def _print_status(schedule: Schedule, with_slurm: bool) -> None:
    record = run_in(schedule.out)
    submitted = record and record.status == "submitted"
    print_status(schedule.steps.values(), slurm.live_jobs() if with_slurm or submitted else {})
