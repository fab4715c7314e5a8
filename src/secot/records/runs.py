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
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from filelock import FileLock, Timeout

from secot import __version__
from secot.errors import UserError
from secot.files import Row, read_json, write_json
from secot.records.outputs import shelved, written_by
from secot.settings import Settings
from secot.tasks import TASK_CODE

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "vllm", "deepspeed", "numpy")
_REPLACEMENT, _CLEARED = ".replacement", ".cleared"
_BOOKKEEPING = {".lock", "run.json", ".run.json.draft"}


class RunSettings(Settings):
    overwrite: bool = False
    """Replace an earlier secot run in the output folder, once the new one is complete."""

    free_on_resume: ClassVar[frozenset[str]] = frozenset()
    """Settings that may change between attempts: speed knobs, and paths whose content is hashed."""

    def deciding_values(self, with_defaults: bool = True) -> Row:
        passed_over = {"overwrite", "out", "output_dir", *self.free_on_resume}
        return self.model_dump(mode="json", exclude=passed_over, exclude_defaults=not with_defaults)


S = TypeVar("S", bound=RunSettings)


@dataclass
class Run:
    folder: Path
    record: Row
    scratch: list[Path] = field(default_factory=list)
    """What is needed only to resume. It goes once the run is marked complete."""

    @property
    def finished(self) -> bool:
        return bool(self.record["status"] == "complete")

    def note(self, **facts: Any) -> None:
        self.record.update(facts)
        write_json(self.folder / "run.json", self.record)


def read_versioned(path: Path) -> Row:
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
        raise UserError(f"{path} was not written by secot")
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} has format version {record['format_version']}; upgrade secot")
    return record


def read_run(folder: Path, *commands: str) -> Row:
    """The record of a finished run of one of `commands`."""
    wanted = " or ".join(f"`secot {command}`" for command in commands)
    if not (folder / "run.json").is_file():
        raise UserError(f"{folder} has no run.json; expected the output of {wanted}")
    record = read_versioned(folder / "run.json")
    if record["command"] not in commands:
        raise UserError(f"{folder} is from `secot {record['command']}`; expected {wanted}")
    if record["status"] != "complete":
        raise UserError(f"{folder} is unfinished; run `secot {record['command']}` again to resume")
    return record


@contextmanager
def exclusive(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or from an earlier `command`."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; the output must be a folder")
    if (folder / "run.json").exists():
        if (earlier := read_versioned(folder / "run.json")["command"]) != command:
            raise UserError(f"{folder} is from `secot {earlier}`; choose another folder")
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
    folder: Path = getattr(settings, key)
    replacement = folder / _REPLACEMENT
    if (replacement / _CLEARED).exists():  # A kill came while the new result was moving in.
        with exclusive(folder, command):
            _move_in(replacement, command)
    if not (settings.overwrite and (folder / "run.json").is_file()):
        return settings
    earlier = read_versioned(folder / "run.json")
    if earlier["command"] != command:
        return settings  # `open_run` refuses it.
    if earlier["status"] != "complete" and not _difference(earlier, settings, earlier["inputs"]):
        return settings  # It is this command's own unfinished attempt.
    _refuse_deleting_inputs(settings, folder, command)
    return settings.model_copy(update={key: replacement})


@contextmanager
def open_run(
    folder: Path, command: str, settings: RunSettings, inputs: Mapping[str, str]
) -> Iterator[Run]:
    """Claim `folder`, and mark it complete when the block ends without an error."""
    created, replaces = not folder.exists(), folder.name == _REPLACEMENT
    with ExitStack() as locks:
        for held in [folder.parent, folder] if replaces else [folder]:
            locks.enter_context(exclusive(held, command))
        run = _claim(folder, command, settings, dict(inputs))
        if run.finished:
            print(f"{folder} is already complete", file=sys.stderr)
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
            remove(*run.scratch)
        if replaces:
            _move_in(folder, command)


def _move_in(replacement: Path, command: str) -> None:
    """Put a complete result in the place of the old one. After a kill, this can start again."""
    folder = replacement.parent
    if not (replacement / _CLEARED).exists():
        Run(folder, read_versioned(folder / "run.json")).note(
            status="replaced", inputs={"replaced": "in part"}
        )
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
    if (replacement / "run.json").exists():
        record = read_versioned(replacement / "run.json")
        own = {key: str(folder) for key in ("out", "output_dir") if key in record["settings"]}
        Run(folder, record).note(settings=record["settings"] | own)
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
    if (folder / "run.json").exists():
        earlier = read_versioned(folder / "run.json")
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
    run = Run(folder, {})
    run.note(
        format_version=FORMAT_VERSION,
        command=command,
        status="running",
        settings=settings.model_dump(mode="json", by_alias=True),
        inputs=inputs,
        versions=_versions(),
    )
    return run


def _difference(earlier: Row, settings: RunSettings, inputs: Row) -> str | None:
    # Validating the stored settings fills in any that a later release has added.
    then, now = type(settings).of(earlier["settings"]).deciding_values(), settings.deciding_values()
    for key in then | now:
        if then.get(key) != now.get(key):
            return f"{key}={then.get(key)!r} (now {now.get(key)!r})"
    for key in earlier["inputs"] | inputs:
        unrecorded = key == TASK_CODE and key not in earlier["inputs"]
        if earlier["inputs"].get(key) != inputs.get(key) and not unrecorded:
            return f"different {key}"
    return None


def _versions() -> dict[str, str]:
    versions = {"secot": __version__, "python": sys.version.split()[0]}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
