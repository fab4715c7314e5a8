"""Output folders. Each has a `run.json` that says what made it and whether it is complete.

The same command resumes an unfinished folder and leaves a finished one alone. Another command, or
other settings, is refused unless `overwrite` is set: see `replacing`.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from secot import __version__
from secot.errors import UserError
from secot.files import Row
from secot.records.folders import contents, exclusive, remove
from secot.records.outputs import shelved
from secot.records.replacing import (
    finish_moving_in,
    move_in,
    new_replacement,
    refuse_deleting_inputs,
    replacements_in,
)
from secot.records.run_record import RunRecord, library_versions, run_in
from secot.settings import Settings, unknown_key
from secot.tasks import TASK_CODE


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
        for key in set(self.allow_unused) - dict(self).keys():
            raise UserError(f"allow_unused: {unknown_key(key, dict(self))}")
        for key, when in self.unused().items():
            self.refuse_given(key, when)

    def refuse_given(self, key: str, when: str) -> None:
        """For a setting that has no effect on this run. `when` says why."""
        is_default = getattr(self, key) == type(self).model_fields[key].default
        if not is_default and key not in self.allow_unused:
            raise UserError(
                f"{key} has no effect {when}; leave it out, or add --allow_unused {key}"
            )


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
def open_run(
    folder: Path, command: str, settings: RunSettings, inputs: Mapping[str, str]
) -> Iterator[Run]:
    """Claim `folder`. Write to the run's own folder; it is complete once the block has ended."""
    earlier = run_in(folder)
    is_complete = earlier and (earlier.command, earlier.status) == (command, "complete")
    if (
        earlier
        and is_complete
        and not (settings.overwrite or _difference(earlier, settings, inputs))
    ):
        release = earlier.versions["secot"]
        by = "" if release == __version__ else f", by secot {release}"
        print(f"{folder} is already complete{by}", file=sys.stderr)
        yield Run(folder, earlier)  # With no lock, since the disk may be read-only.
        return
    if not earlier:
        settings.refuse_unused()
    is_new = not folder.exists()
    with exclusive(folder, command):
        run = _claim(folder, command, settings, inputs)
        replaces = run.folder != folder
        try:
            yield run
        except Exception:
            if not contents(run.folder):  # Nothing to resume: leave no claim in a retry's way.
                remove(run.folder if is_new or replaces else folder / RunRecord.file_name)
            raise
        if not run.finished:
            run.note(status="complete", shelved=shelved(command, run.folder))
            remove(*run.temporary)
        if replaces:
            move_in(run.folder, command)


def _claim(folder: Path, command: str, settings: RunSettings, inputs: Mapping[str, str]) -> Run:
    just_replaced = finish_moving_in(folder, command)
    if not (earlier := run_in(folder)):
        return begin_run(folder, command, settings, inputs)
    difference = _difference(earlier, settings, inputs)
    is_to_redo = settings.overwrite and earlier.status == "complete" and not just_replaced
    if not difference and not is_to_redo:
        return Run(folder, earlier)
    if not settings.overwrite:
        raise UserError(
            f"{folder} holds a run with {difference}; choose another folder, or add --overwrite"
        )
    refuse_deleting_inputs(settings, folder, command)
    for replacement in replacements_in(folder):
        if (attempt := run_in(replacement)) and not _difference(attempt, settings, inputs):
            return Run(replacement, attempt)
    settings.refuse_unused()
    return begin_run(new_replacement(folder), command, settings, inputs)


def begin_run(folder: Path, command: str, settings: Settings, inputs: Mapping[str, str]) -> Run:
    record = RunRecord(
        command=command,
        status="running",
        settings=settings.stored(),
        inputs=dict(inputs),
        versions=library_versions(),
    )
    record.write(folder)
    return Run(folder, record)


def _difference(earlier: RunRecord, settings: RunSettings, inputs: Mapping[str, str]) -> str | None:
    # Validating the stored settings fills in any that a later release has added.
    then, now = type(settings).of(earlier.settings).deciding_values(), settings.deciding_values()
    for key in then | now:
        if then.get(key) != now.get(key):
            return f"{key}={then.get(key)!r} (now {now.get(key)!r})"
    for key in earlier.inputs | dict(inputs):
        # 0.1.0 did not record a task's code.
        unrecorded = key == TASK_CODE and key not in earlier.inputs
        if earlier.inputs.get(key) != inputs.get(key) and not unrecorded:
            return f"different {key}"
    return None
