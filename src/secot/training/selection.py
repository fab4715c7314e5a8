"""After training: export each snapshot, let it answer validation problems, and keep the best.

Every rank takes a share of both, with an engine on its own GPU. A share is an ordinary evaluation,
so it resumes as one does. After GRPO the starting weights are a candidate too, as step 0.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from secot.errors import UserError
from secot.evaluation.run import EvalSettings, evaluate
from secot.evaluation.statistics import wilson
from secot.files import Row, load_rows, read_json, write_rows
from secot.models.provenance import TRAINING_KEYS, TRAINING_LOG
from secot.progress import progress
from secot.reach.plan import PLAN
from secot.records.checkpoint import Checkpoint, Course, ValidationPoint
from secot.records.evaluation import Summary
from secot.records.folders import remove
from secot.records.migrations import migrated
from secot.stopping import stop_if_requested
from secot.training import ranks
from secot.training.lineage import VALIDATION
from secot.training.settings import TrainingSettings

PREPARED, TRAINED = "record.json", "trained.json"
"""The files in `work/` that end the first two phases of a job."""
_START = 0


def validation_settings(
    settings: TrainingSettings, defaults: Row, model: Path, problems: Path, out: Path
) -> EvalSettings:
    if "server" in settings.validation:
        raise UserError("validation.server: a server holds one model, and each snapshot is another")
    values = {"trust_remote_code": settings.trust_remote_code, **defaults, **settings.validation}
    paths = {"model": str(model), "problems": problems, "out": out}
    chosen = EvalSettings.of(values | paths, "validation")
    chosen.refuse_unused()
    return chosen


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
        self.checkpoint = Checkpoint.of(migrated("Checkpoint", read_json(self.work / PREPARED)))
        self.trained = read_json(self.work / TRAINED)
        self.candidates = (self.folder if settings.keep_candidates else self.work) / "steps"
        validation = self.work / VALIDATION
        self.problems = load_rows(validation) if validation.exists() else []
        engine = validation_settings(settings, {}, Path(), Path(), Path())
        gpus = engine.shards * engine.vllm_args.get("tensor_parallel_size", 1)
        self.spreads_itself = gpus > 1 or bool(engine.shard_launcher)

    def steps(self) -> list[int]:
        """Of the snapshots that matter, whether or not they have been exported yet."""
        steps = {int(path.stem) for path in self.work.glob("snapshots/*.pt")}
        steps |= {
            int(path.parent.name) for path in self.candidates.glob(f"*/{Checkpoint.file_name}")
        }
        if self.problems and self.settings.start_is_candidate:
            steps.add(_START)
        return sorted(steps) if self.problems or self.settings.keep_candidates else [max(steps)]

    def export(self, steps: Sequence[int]) -> None:
        from secot.training.weights import export, export_start

        dtype = self.settings.exported_dtype(Course.of(self.trained).compute_dtype == "bfloat16")
        for step in steps:
            out, snapshot = self.candidates / str(step), self.work / "snapshots" / f"{step}.pt"
            if (out / Checkpoint.file_name).exists():
                continue
            if step == _START:
                export_start(self.settings, out)
            else:
                export(snapshot, self.settings, dtype, out)
            shutil.copyfile(self.work / TRAINING_KEYS, out / TRAINING_KEYS)
            self.checkpoint.but(step=step, snapshot=True).write(out)
            remove(snapshot)
            stop_if_requested(f"the export of step {step}")

    def _results(self, share: Share) -> Path:
        return self.work / f"validation-{share.step}-{share.part}-of-{share.parts}"

    def validate(self, shares: Sequence[Share]) -> None:
        if not shares:
            return
        with progress("validate", len(shares), unit=" candidates") as bar:
            for share in shares:
                self._answer(share)
                bar.update()

    def _answer(self, share: Share) -> None:
        out = self._results(share)
        if (out / "summary.json").exists():
            return
        problems = out.with_suffix(".jsonl")
        write_rows(problems, self.problems[share.part :: share.parts])
        defaults: Row = {
            "task": self.checkpoint.origin.task,
            **self.checkpoint.validation_budget,
        }
        defaults["overwrite"] = True  # An attempt with another engine may have failed here.
        if not self.spreads_itself:
            defaults |= ranks.own_engine()
        model = self.candidates / str(share.step)
        with ranks.outside_the_job():
            evaluate(validation_settings(self.settings, defaults, model, problems, out))
        stop_if_requested(f"the validation of step {share.step}")

    def keep_best(self, steps: Sequence[int], shares: Sequence[Share]) -> None:
        curve = [self._point(step, shares) for step in steps] if shares else []
        best = max(curve, key=lambda p: (p.rate, p.step)).step if curve else max(steps)
        shutil.copytree(self.candidates / str(best), self.folder, dirs_exist_ok=True)
        self.checkpoint.but(step=best, snapshot=False, validation=curve).write(self.folder)
        if self.checkpoint.hard_problems is not None:
            shutil.copyfile(self.work / PLAN, self.folder / PLAN)
        write_rows(self.folder / TRAINING_LOG, self.trained["log"])
        _print_choice(curve, best)

    def _point(self, step: int, shares: Sequence[Share]) -> ValidationPoint:
        parts = [Summary.read(self._results(share)) for share in shares if share.step == step]
        count = sum(part.overall.count for part in parts)
        solved = sum(part.overall.correct for part in parts) / count
        low, high = wilson(solved, count)
        decoding = parts[0].procedure.decoding
        return ValidationPoint(
            step=step,
            count=count,
            rate=solved,
            low=low,
            high=high,
            engine=decoding.engine if decoding else None,
            shares=len(parts),
        )


def _print_choice(curve: Sequence[ValidationPoint], best: int) -> None:
    for point in curve:
        solved = f"{round(point.rate * point.count):,} of {point.count:,} solved"
        interval = f"{100 * point.low:.1f} to {100 * point.high:.1f}"
        print(f"validation at step {point.step:,}: {solved}, {point.rate:.1%} ({interval})")
    if not curve:
        why = "the last; there are no validation problems"
    elif best == _START:
        why = "the starting weights: every trained snapshot solved fewer validation problems"
    else:
        why = f"the best of {len(curve)} candidates" if len(curve) > 1 else "the only candidate"
    print(f"exported step {best:,}, {why}")
