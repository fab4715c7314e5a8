"""Holding an output folder, so that two jobs never write to one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from secot.errors import UserError
from secot.records.run_record import run_in

BOOKKEEPING = {".lock", "run.json", ".run.json.draft"}


@contextmanager
def exclusive(folder: Path, command: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or from an earlier `command`."""
    if folder.is_file():
        raise UserError(f"{folder} is a file; the output must be a folder")
    if earlier := run_in(folder):
        if earlier.command != command:
            raise UserError(f"{folder} is from `secot {earlier.command}`; choose another folder")
    elif folder.exists() and contents(folder):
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


def is_busy(folder: Path) -> bool:
    return is_held(folder / ".lock")


def is_held(lock: Path) -> bool:
    """A lock that cannot be taken for another reason, as on a read-only disk, counts as free."""
    try:
        with FileLock(lock, timeout=0) if lock.exists() else nullcontext():
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def skip_mark(folder: Path) -> Path:
    """The file that stands for a study's step that had nothing to do, such as a late round."""
    return folder.with_name(f"{folder.name}.skipped")


def contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name not in BOOKKEEPING]


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
