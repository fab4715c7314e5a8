"""What can be known of a run's validation before it trains."""

from pathlib import Path
from typing import Any

from secot.errors import UserError
from secot.records.origin import Origin
from secot.tasks.base import Task
from secot.training.selection import validation_settings
from secot.training.settings import TrainingSettings


def refuse_unsuited_validation(settings: TrainingSettings, origin: Origin, task: Task[Any]) -> None:
    chosen = validation_settings(settings, {}, Path(), Path(), Path())
    try:
        chosen.refuse_unsuited(origin.format, origin.steps_format(task), chosen.shots or 0)
    except UserError as error:
        raise UserError(f"validation: {error}") from None
