"""After training: export each snapshot, let it answer validation problems, and keep the best.

Every rank takes a share of both, with an engine on its own GPU. A share is an ordinary evaluation,
so it resumes as one does.
"""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from secot.errors import UserError
from secot.evaluation.run import EvalSettings, evaluate
from secot.evaluation.statistics import rate
from secot.files import Row, load_rows, read_json, write_json, write_rows
from secot.models.checkpoints import RECORD
from secot.models.provenance import TRAINING_KEYS, read_record, training_keys
from secot.reach.plan import PLAN
from secot.records.runs import FORMAT_VERSION, remove
from secot.stopping import stop_if_requested
from secot.training import ranks
from secot.training.corpus import Coverage
from secot.training.settings import TrainingSettings

VALIDATION = "validation.jsonl"


def record_coverage(
    settings: TrainingSettings, coverage: Coverage, validation: Sequence[Any]
) -> Row:
    """Store the validation problems, and what this model and those before it were trained on."""
    base = settings.model_name_or_path
    earlier = read_record(base) if settings.start.has_weights else {}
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
    settings: TrainingSettings, defaults: Row, model: Path, problems: Path, out: Path
) -> EvalSettings:
    if "server" in settings.validation:
        raise UserError("validation.server: a server holds one model, and each snapshot is another")
    values = {"trust_remote_code": settings.trust_remote_code, **defaults, **settings.validation}
    paths = {"model": str(model), "problems": problems, "out": out}
    return EvalSettings.of(values | paths, "validation")


class Share(NamedTuple):
    """Every `parts`-th validation problem from `part` on, for one snapshot."""

    step: int
    part: int
    parts: int


def validation_shares(steps: Sequence[int], problems: int, processes: int) -> list[Share]:
    """Share n is for rank n modulo the ranks. Starting an engine is slow, so a rank starts few."""
    shares = []
    for place, step in enumerate(steps):
        parts = min(problems, max(1, len(range(place, processes, len(steps)))))
        shares += [Share(step, part, parts) for part in range(parts)]
    return shares


def select(settings: TrainingSettings) -> None:
    """Every rank calls this."""
    selection = _Selection(settings)
    steps = ranks.on_first_rank(selection.steps)
    ranks.on_every_rank(lambda: selection.export(steps[ranks.rank() :: ranks.world_size()]))
    # An engine that the user spreads over several GPUs is started by rank 0 alone.
    workers = 1 if selection.spreads_itself else ranks.world_size()
    shares = validation_shares(steps, len(selection.problems), workers)
    mine = shares[ranks.rank() :: workers] if ranks.rank() < workers else []
    ranks.on_every_rank(lambda: selection.validate(mine))
    ranks.on_first_rank(lambda: selection.keep_best(steps, shares))


class _Selection:
    def __init__(self, settings: TrainingSettings) -> None:
        self.settings, self.work, self.folder = settings, settings.work, settings.output_dir
        self.record = read_json(self.work / "record.json")
        self.trained = read_json(self.work / "trained.json")
        self.candidates = (self.folder if settings.keep_candidates else self.work) / "steps"
        validation = self.work / VALIDATION
        self.problems = load_rows(validation) if validation.exists() else []
        engine = validation_settings(settings, {}, Path(), Path(), Path())
        gpus = engine.shards * engine.vllm_args.get("tensor_parallel_size", 1)
        self.spreads_itself = gpus > 1 or bool(engine.shard_launcher)

    def steps(self) -> list[int]:
        """Of the snapshots that matter, whether or not they have been exported yet."""
        steps = {int(path.stem) for path in self.work.glob("snapshots/*.pt")}
        steps |= {int(path.parent.name) for path in self.candidates.glob(f"*/{RECORD}")}
        return sorted(steps) if self.problems or self.settings.keep_candidates else [max(steps)]

    def export(self, steps: Sequence[int]) -> None:
        from secot.training.weights import export

        dtype = self.settings.exported_dtype(self.trained["compute_dtype"] == "bfloat16")
        for step in steps:
            out, snapshot = self.candidates / str(step), self.work / "snapshots" / f"{step}.pt"
            if (out / RECORD).exists():
                continue
            export(snapshot, self.settings, dtype, out)
            shutil.copyfile(self.work / TRAINING_KEYS, out / TRAINING_KEYS)
            write_json(out / RECORD, self._record_of(step))
            remove(snapshot)
            stop_if_requested(f"the export of step {step}")

    def _record_of(self, step: int) -> Row:
        return {"format_version": FORMAT_VERSION, **self.record, "step": step}

    def _results(self, share: Share) -> Path:
        return self.work / f"validation-{share.step}-{share.part}-of-{share.parts}"

    def validate(self, shares: Sequence[Share]) -> None:
        for share in shares:
            out = self._results(share)
            if (out / "summary.json").exists():
                continue
            problems = out.with_suffix(".jsonl")
            write_rows(problems, self.problems[share.part :: share.parts])
            defaults = {"task": self.record["task"], **self.record.get("validation_budget", {})}
            defaults["overwrite"] = True  # An attempt with another engine may have failed here.
            if not self.spreads_itself:
                defaults |= ranks.own_engine()
            model = self.candidates / str(share.step)
            with ranks.outside_the_job():
                evaluate(validation_settings(self.settings, defaults, model, problems, out))
            stop_if_requested(f"the validation of step {share.step}")

    def keep_best(self, steps: Sequence[int], shares: Sequence[Share]) -> None:
        curve = [self._point(step, shares) for step in steps] if shares else []
        best = max(curve, key=lambda p: (p["rate"], p["step"]))["step"] if curve else max(steps)
        shutil.copytree(self.candidates / str(best), self.folder, dirs_exist_ok=True)
        write_json(self.folder / RECORD, self._record_of(best) | {"validation": curve})
        if self.record.get("hard_problems") is not None:
            shutil.copyfile(self.work / PLAN, self.folder / PLAN)
        write_rows(self.folder / "training_log.jsonl", self.trained["log"])

    def _point(self, step: int, shares: Sequence[Share]) -> Row:
        parts = [read_json(self._results(s) / "summary.json") for s in shares if s.step == step]
        found = rate(sum(part["correct"] for part in parts), sum(part["count"] for part in parts))
        return {
            "step": step,
            **{key: found[key] for key in ("count", "rate", "low", "high")},
            "engine": parts[0]["decoding"]["engine"],
            "shares": len(parts),
        }
