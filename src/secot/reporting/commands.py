"""The commands and the study file that repeat a result, from the settings that runs record."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from secot.data.settings import DataSettings
from secot.evaluation.score import ScoreSettings
from secot.evaluation.settings import EvalSettings
from secot.reach.probe import ProbeSettings
from secot.records.run_record import RunRecord, run_in
from secot.reporting.results import Result
from secot.self_training.settings import RoundSettings
from secot.settings import Settings
from secot.tasks import BUILT_IN
from secot.training.grpo_settings import GrpoSettings
from secot.training.sft_settings import SftSettings

_SETTINGS: dict[str, type[Settings]] = {
    "data": DataSettings,
    "sft": SftSettings,
    "grpo": GrpoSettings,
    "eval": EvalSettings,
    "score": ScoreSettings,
    "probe": ProbeSettings,
    "round": RoundSettings,
}
_SECRET = re.compile(r"(?i)(\w+_)?(api_key|password|secret)|((hub|hf|auth|access)_)?token")
_LOGIN = re.compile(r"(?<=://)[^/@]+@|\?.*")
"""The parts of a URL that can hold a secret."""


def _shareable(value: Any) -> Any:
    """Without keys and logins, since a report is sent to other people."""
    if isinstance(value, dict):
        return {
            key: "<removed>" if each and _SECRET.fullmatch(key) else _shareable(each)
            for key, each in value.items()
        }
    if isinstance(value, list):
        return list(map(_shareable, value))
    is_url = isinstance(value, str) and re.fullmatch(r"\w+://\S+", value)
    return _LOGIN.sub("", value) if is_url else value


def _without_unset(values: Any) -> Any:
    """In a study file, a null would remove an entry or ask for it."""
    if not isinstance(values, dict):
        return values
    return {key: _without_unset(each) for key, each in values.items() if each is not None}


def command_line(command: str, settings: Mapping[str, Any]) -> str:
    """With the settings that differ from their defaults."""
    kind = _SETTINGS[command]
    defaults = kind.model_construct().stored()
    words = ["secot", command]
    unused = kind.of(_shareable(dict(settings))).unused()
    needed = [
        k for k in settings.get("allow_unused", []) if k in unused and settings[k] != defaults[k]
    ]
    for key, value in _shareable({**settings, "allow_unused": needed}).items():
        if key == "overwrite" or (key in defaults and value == _shareable(defaults[key])):
            continue
        is_list = isinstance(value, list) and key in kind.model_fields
        values = value if is_list else [value]
        words += [f"--{key}", *(v if isinstance(v, str) else json.dumps(v) for v in values)]
    return shlex.join(words)


def commands_behind(result: Result) -> Iterator[str]:
    """The data, the last training and the evaluation, as far as they are on record."""
    procedure, task = result.summary.procedure, result.summary.origin.task
    yield "# Give new output folders, since a finished one is left alone."
    if task not in BUILT_IN:
        yield f"# The task's module {task.partition(':')[0]!r} must be at hand."
    if training := procedure.training:
        if folder := training.settings.get("dataset_name"):
            data = run_in(Path(folder))
            if data and data.command in ("data", "round"):
                yield command_line(data.command, data.settings)
            else:
                yield f"# The command that made {folder!r} is unknown."
        yield command_line(training.command, training.settings)
    elif procedure.checkpoint:
        yield "# The command that trained the model is unknown."
    run = RunRecord.read(result.folder)
    yield command_line(run.command, run.settings)


def study_file(folder: Path) -> str | None:
    """The design of the study that an evaluation or a probe is a step of."""
    step = folder.resolve()
    study = run_in(step.parent.parent)
    if not study or f"{step.parent.name}/{step.name}" not in (path for _, path in study.results):
        return None
    return yaml.safe_dump(
        _shareable(_without_unset(study.settings)), sort_keys=False, default_flow_style=None
    )
