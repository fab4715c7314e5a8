"""Output folders. Each has a `run.json` that says what made it and whether it is complete.

The same command resumes an unfinished folder and leaves a finished one alone. Another command, or
other settings, is refused unless `overwrite` is set. The new run then works in `.replacement/`,
inside the folder, and takes the old result's place only once it is complete.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from filelock import FileLock, Timeout
from pydantic import Field

from secot.errors import UserError
from secot.files import Row
from secot.records.outputs import shelved, written_by
from secot.records.run import RunRecord, library_versions, read_run, run_in
from secot.settings import Settings
from secot.tasks import TASK_CODE

_REPLACEMENT, _CLEARED = ".replacement", ".cleared"
_BOOKKEEPING = {".lock", "run.json", ".run.json.draft"}

__all__ = [
    "Run",
    "RunSettings",
    "begin_run",
    "exclusive",
    "is_busy",
    "open_run",
    "read_run",
    "remove",
    "staged",
]


class RunSettings(Settings):
    overwrite: bool = False
    """Replace an earlier secot run in the output folder, once the new one is complete."""
    allow_unused: list[str] = Field(default=[])
    """Settings to accept even if they have no effect on this run."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset()
    """Settings that may change between attempts: speed knobs, and paths whose content is hashed."""

    def deciding_values(self, with_defaults: bool = True) -> Row:
        passed_over = {"overwrite", "allow_unused", "out", "output_dir", *self.free_on_resume}
        return self.model_dump(mode="json", exclude=passed_over, exclude_defaults=not with_defaults)

    def refuse_unused(self) -> None:
        for key, when in self.unused().items():
            self.refuse_given(key, when)

    def refuse_given(self, key: str, when: str) -> None:
        """For a setting that has no effect on this run. `when` says why."""
        is_default = getattr(self, key) == type(self).model_fields[key].default
        if not is_default and key not in self.allow_unused:
            raise UserError(
                f"{key} has no effect {when}; leave it out, or add --allow_unused {key}"
            )


S = TypeVar("S", bound=RunSettings)


@dataclass
class Run:
    folder: Path
    record: RunRecord
    temporary: list[Path] = field(default_factory=list)
    """What is needed only to resume. It goes once the run is marked complete."""

    @property
    def finished(self) -> bool:
        return self.record.status == "complete"

    def note(self, **facts: Any) -> None:
        self.record = self.record.but(**facts)
        self.record.write(self.folder)


@contextmanager
def exclusive(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or from an earlier `command`."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; the output must be a folder")
    if earlier := run_in(folder):
        if earlier.command != command:
            raise UserError(f"{folder} is from `secot {earlier.command}`; choose another folder")
    elif folder.exists() and _contents(folder):
        raise UserError(f"{folder} holds files that secot did not write; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0.5)  # `is_busy` holds it for an instant.
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"another job is writing to {folder}") from None
    try:
        yield
    finally:
        lock.release()


def staged(settings: S, command: str, key: str = "out") -> S:
    """The settings with the folder that this attempt writes to, for `open_run`."""
    settings.refuse_unused()
    folder: Path = getattr(settings, key)
    replacement = folder / _REPLACEMENT
    if (replacement / _CLEARED).exists():  # A kill came while the new result was moving in.
        with exclusive(folder, command):
            _move_in(replacement, command)
    earlier = run_in(folder)
    if not (settings.overwrite and earlier):
        return settings
    if earlier.command != command:
        return settings  # `open_run` refuses it.
    if earlier.status != "complete" and not _difference(earlier, settings, earlier.inputs):
        return settings  # It is this command's own unfinished attempt.
    _refuse_deleting_inputs(settings, folder, command)
    return settings.model_copy(update={key: replacement})


@contextmanager
def open_run(
    folder: Path, command: str, settings: RunSettings, inputs: Mapping[str, str]
) -> Iterator[Run]:
    """Claim `folder`, and mark it complete when the block ends without an error."""
    created, replaces = not folder.exists(), folder.name == _REPLACEMENT
    earlier = run_in(folder)
    done = earlier and (earlier.command, earlier.status) == (command, "complete")
    if earlier and done and not replaces and not _difference(earlier, settings, dict(inputs)):
        print(f"{folder} is already complete", file=sys.stderr)
        yield Run(folder, earlier)  # With no lock, since the disk may be read-only.
        return
    with ExitStack() as locks:
        for held in [folder.parent, folder] if replaces else [folder]:
            locks.enter_context(exclusive(held, command))
        run = _claim(folder, command, settings, dict(inputs))
        try:
            yield run
        except Exception:
            if not _contents(folder):  # Nothing to resume: leave no claim in a retry's way.
                (folder / "run.json").unlink()
                if created:
                    shutil.rmtree(folder, ignore_errors=True)
            raise
        if not run.finished:
            run.note(status="complete", shelved=shelved(command, folder))
            remove(*run.temporary)
        if replaces:
            _move_in(folder, command)


def _move_in(replacement: Path, command: str) -> None:
    """Put a complete result in the place of the old one. After a kill, this can start again."""
    folder = replacement.parent
    if not (replacement / _CLEARED).exists():
        Run(folder, RunRecord.read(folder)).note(status="replaced", inputs={"replaced": "in part"})
        _delete_outputs(folder, command)
        (replacement / _CLEARED).touch()
    for path in [path for path in replacement.rglob("*") if path.is_file()]:
        if path.name not in {*_BOOKKEEPING, _CLEARED}:
            target = folder / path.relative_to(replacement)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():  # The old result is gone, so this is someone else's.
                kept = target.with_name(f"{target.name}.kept-{time.time_ns()}")
                target.replace(kept)
                print(f"{target} was in the way, and is now {kept.name}", file=sys.stderr)
            path.replace(target)
    if record := run_in(replacement):
        own = {key: str(folder) for key in ("out", "output_dir") if key in record.settings}
        Run(folder, record).note(settings=record.settings | own)
    shutil.rmtree(replacement, ignore_errors=True)


def _delete_outputs(folder: Path, command: str) -> None:
    paths = written_by(command, folder)
    remove(*reversed(paths))  # A data set's card goes last, since it names the other files.
    for parent in sorted({path.parent for path in paths} - {folder}):
        with suppress(OSError):  # It still holds a user's files.
            os.removedirs(parent)


def _refuse_deleting_inputs(settings: RunSettings, folder: Path, command: str) -> None:
    doomed = [path.resolve() for path in written_by(command, folder)]
    for value in settings.model_dump(exclude={"out", "output_dir"}).values():
        for given in value if isinstance(value, list) else [value]:
            if isinstance(given, Path | str) and given and os.path.exists(given):
                path = Path(given).resolve()
                inside = path.is_relative_to(folder.resolve())
                if inside and any(d.is_relative_to(path) or path.is_relative_to(d) for d in doomed):
                    raise UserError(f"--overwrite would delete the input {given}")


def is_busy(folder: Path) -> bool:
    if not (folder / ".lock").exists():
        return False
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in _BOOKKEEPING]


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _claim(folder: Path, command: str, settings: RunSettings, inputs: Row) -> Run:
    if earlier := run_in(folder):
        difference = _difference(earlier, settings, inputs)
        if not difference:
            return Run(folder, earlier)
        if not settings.overwrite:
            raise UserError(
                f"{folder} holds a run with {difference}; choose another folder, or add --overwrite"
            )
        # After `staged`, only an unfinished attempt is here, and its inputs no longer hold.
        Run(folder, earlier).note(status="running", inputs={"replaced": "in part"})
        _delete_outputs(folder, command)
    return begin_run(folder, command, settings, inputs)


def begin_run(folder: Path, command: str, settings: Settings, inputs: Row) -> Run:
    record = RunRecord(
        command=command,
        status="running",
        settings=settings.stored(),
        inputs=inputs,
        versions=library_versions(),
    )
    record.write(folder)
    return Run(folder, record)


def _difference(earlier: RunRecord, settings: RunSettings, inputs: Row) -> str | None:
    # Validating the stored settings fills in any that a later release has added.
    then, now = type(settings).of(earlier.settings).deciding_values(), settings.deciding_values()
    for key in then | now:
        if then.get(key) != now.get(key):
            return f"{key}={then.get(key)!r} (now {now.get(key)!r})"
    for key in earlier.inputs | inputs:
        # 0.1.0 did not record a task's code.
        unrecorded = key == TASK_CODE and key not in earlier.inputs
        if earlier.inputs.get(key) != inputs.get(key) and not unrecorded:
            return f"different {key}"
    return None
