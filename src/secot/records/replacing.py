"""`--overwrite`: a new result grows in `.replacement/`, and moves in only once it is complete.

Each function needs the folder's lock. Moving in has three steps, and after a kill it goes on:

1. The replacement is marked `.ready`, and the folder's record says "replaced".
2. The old outputs are deleted, and the replacement is marked `.cleared`.
3. Its files move up, its record last. Then it is discarded, with any abandoned replacement.
"""

import os
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from secot.errors import UserError
from secot.records.folders import BOOKKEEPING, remove
from secot.records.outputs import written_by
from secot.records.run_record import RunRecord
from secot.settings import Settings

_REPLACEMENT, _READY, _CLEARED, _DISCARDED = ".replacement", ".ready", ".cleared", ".discarded"


def replacements_in(folder: Path) -> list[Path]:
    """There is one for each set of settings that was tried, so a mistyped flag costs none."""
    return sorted(folder.glob(f"{_REPLACEMENT}*"))


def new_replacement(folder: Path) -> Path:
    names = (_REPLACEMENT if number == 1 else f"{_REPLACEMENT}-{number}" for number in count(1))
    replacement = next(folder / name for name in names if not (folder / name).exists())
    replacement.mkdir()
    return replacement


def finish_moving_in(folder: Path, command: str) -> bool:
    """Whether a kill had come while a result was moving in."""
    for replacement in replacements_in(folder):
        if (replacement / _READY).exists():
            move_in(replacement, command)
            return True
    return False


def move_in(replacement: Path, command: str) -> None:
    folder = replacement.parent
    (replacement / _READY).touch()
    if not (replacement / _CLEARED).exists():
        RunRecord.read(folder).but(status="replaced").write(folder)
        _delete_outputs(folder, command)
        (replacement / _CLEARED).touch()
    for path in [path for path in replacement.rglob("*") if path.is_file() or path.is_symlink()]:
        if path.name not in {*BOOKKEEPING, _READY, _CLEARED}:
            _move(path, folder / path.relative_to(replacement))
    record = RunRecord.read(replacement)
    own = {key: str(folder) for key in ("out", "output_dir") if key in record.settings}
    record.but(settings=record.settings | own).write(folder)
    for each in replacements_in(folder):
        remove(folder / _DISCARDED)
        remove(each.rename(folder / _DISCARDED))  # Half a replacement must never look whole.


def _move(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():  # The old result is gone, so this is someone else's.
        kept = target.with_name(f"{target.name}.kept-{time.time_ns()}")
        target.replace(kept)
        print(f"{target} was in the way, and is now {kept.name}", file=sys.stderr)
    path.replace(target)


def _delete_outputs(folder: Path, command: str) -> None:
    paths = written_by(command, folder)
    remove(*reversed(paths))  # A data set's card goes last, since it names the other files.
    for parent in sorted({path.parent for path in paths} - {folder}):
        with suppress(OSError):  # It still holds a user's files.
            os.removedirs(parent)


def refuse_deleting_inputs(settings: Settings, folder: Path, command: str) -> None:
    doomed = [path.resolve() for path in written_by(command, folder)]
    for value in settings.model_dump(exclude={"out", "output_dir"}).values():
        for given in value if isinstance(value, list) else [value]:
            if isinstance(given, Path | str) and given and os.path.exists(given):
                path = Path(given).resolve()
                inside = path.is_relative_to(folder.resolve())
                if inside and any(d.is_relative_to(path) or path.is_relative_to(d) for d in doomed):
                    raise UserError(f"--overwrite would delete the input {given}")
