"""`run.json`: what made a folder, and whether it is complete."""

import sys
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from secot import __version__
from secot.errors import UserError
from secot.files import Row
from secot.records.base import StoredRecord
from secot.records.checkpoint import Course

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "vllm", "deepspeed", "numpy")


class RunRecord(StoredRecord):
    file_name = "run.json"

    command: str
    status: Literal["running", "submitted", "replaced", "complete"]
    settings: dict[str, Any]
    inputs: dict[str, str]
    """A hash of each file and model that decides the result."""
    versions: dict[str, str]

    trainer: dict[str, Any] | None = None
    """Every setting of TRL's trainer, with its defaults filled in."""
    training: Course | None = None
    model_calls_in_last_attempt: int | None = None
    shelved: list[str] = []
    """A report's figures and tables."""
    results: list[tuple[str, str]] = []
    """A study's evaluations and probes, each as its label and its folder."""

    def dump(self) -> Row:
        """Without the fields that this command has no use for."""
        unused = {key for key, value in self if value is None or value == []}
        return {key: value for key, value in super().dump().items() if key not in unused}


def run_in(folder: Path) -> RunRecord | None:
    return RunRecord.read(folder) if (folder / RunRecord.file_name).is_file() else None


def read_run(folder: Path, *commands: str) -> RunRecord:
    """The record of a finished run of one of `commands`."""
    wanted = " or ".join(f"`secot {command}`" for command in commands)
    if not (record := run_in(folder)):
        raise UserError(f"{folder} has no run.json; expected the output of {wanted}")
    if record.command not in commands:
        raise UserError(f"{folder} is from `secot {record.command}`; expected {wanted}")
    if record.status != "complete":
        raise UserError(f"{folder} is unfinished; run `secot {record.command}` again to resume")
    return record


def library_versions() -> dict[str, str]:
    versions = {"secot": __version__, "python": sys.version.split()[0]}
    for name in _LIBRARIES:
        for distribution in metadata.distributions(name=name):
            versions.setdefault(name, distribution.version)
    return versions
