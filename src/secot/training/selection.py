"""After training: export each snapshot, let it answer validation problems, and keep the best."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from secot.errors import UserError
from secot.evaluation.run import EvalSettings, evaluate
from secot.files import Row, read_json, write_json, write_rows
from secot.models.records import RECORD, TRAINING_KEYS, read_record, training_keys
from secot.models.tiny import TINY
from secot.reach.plan import PLAN
from secot.runs import FORMAT_VERSION, remove
from secot.training.corpus import Coverage
from secot.training.saving import snapshots
from secot.training.settings import TrainingSettings
from secot.training.weights import export

VALIDATION = "validation.jsonl"


def record_coverage(
    settings: TrainingSettings, coverage: Coverage, validation: Sequence[Any]
) -> Row:
    """Store the validation problems, and what this model and those before it were trained on."""
    base = settings.model_name_or_path
    earlier = {} if base == TINY else read_record(base)
    if earlier:
        coverage.keys |= training_keys(base)
    for axis, (low, high) in earlier.get("training_range", {}).items():
        if own := coverage.ranges.get(axis):
            coverage.ranges[axis] = min(low, own[0]), max(high, own[1])
    coverage.refuse_overlap(validation, "validation")
    np.save(settings.work / TRAINING_KEYS, np.array(sorted(coverage.keys), np.int64))
    if validation:
        write_rows(settings.work / VALIDATION, map(coverage.task.dump, validation))
    elif settings.validation_count and settings.candidates > 1:
        print("there is no validation split, so the last step is exported", file=sys.stderr)
    return {"base_model": base, "seed": settings.seed, "training_range": coverage.ranges}


def validation_settings(
    settings: TrainingSettings, record: Row, model: Path, out: Path
) -> EvalSettings:
    values = {
        # The trainer's process may still hold some of the GPU, and one model follows another.
        "engine": "transformers",
        "trust_remote_code": settings.trust_remote_code,
        **settings.validation,
        "model": str(model),
        "task": record.get("task"),
        "problems": settings.work / VALIDATION,
        "out": out,
    }
    return EvalSettings.of(values, "validation")


def select(folder: Path) -> None:
    settings = TrainingSettings.of(read_json(folder / "run.json")["settings"])
    settings = settings.model_copy(update={"output_dir": folder})
    work = settings.work
    record, trained = read_json(work / "record.json"), read_json(work / "trained.json")
    dtype = trained["compute_dtype"] if settings.export_dtype == "auto" else settings.export_dtype
    found = snapshots(settings)
    validating = (work / VALIDATION).exists()

    def export_step(step: int, out: Path, **more: object) -> None:
        export(work / "start", found[step], settings, dtype, out)
        shutil.copyfile(work / TRAINING_KEYS, out / TRAINING_KEYS)
        write_json(out / RECORD, {"format_version": FORMAT_VERSION, **record, "step": step, **more})

    curve = []
    for step in found if validating or settings.keep_candidates else ():
        model = folder / "steps" / str(step) if settings.keep_candidates else work / "candidate"
        result = work / f"validation-{step}" / "summary.json"
        if not result.exists():
            remove(result.parent)
            export_step(step, model)
            if validating:
                evaluate(validation_settings(settings, record, model, result.parent))
        if validating:
            summary = read_json(result)
            curve.append(
                {"step": step, **{k: summary[k] for k in ("count", "rate", "low", "high")}}
            )
    best = (
        max(curve, key=lambda point: (point["rate"], point["step"]))["step"]
        if curve
        else max(found)
    )
    export_step(best, folder, validation=curve)
    if record.get("hard_problems") is not None:
        shutil.copyfile(work / PLAN, folder / PLAN)
    write_rows(folder / "training_log.jsonl", trained["log"])


if __name__ == "__main__":
    try:
        select(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(f"secot: {error}")
