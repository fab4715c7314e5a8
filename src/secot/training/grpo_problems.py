"""The task and the problems of a GRPO run."""

from typing import Any

from secot.data.splits import check_count, side_of, split_problems
from secot.errors import UserError
from secot.files import Row, file_hash, read_rows
from secot.models.checkpoints import model_hash
from secot.models.provenance import read_checkpoint
from secot.reach.plan import PLAN
from secot.records.origin import resolve
from secot.tasks import parse_problem, source_hashes
from secot.training.corpus import Corpus
from secot.training.grpo_settings import GrpoSettings


class Problems:
    """The task and the problems of one run, from a plan, a data set or the task itself."""

    def __init__(self, settings: GrpoSettings) -> None:
        self.settings = settings
        model = settings.model_name_or_path
        self.corpus = settings.dataset_name and Corpus.open(settings.dataset_name, settings.task)
        self.plan = (
            settings.plan / PLAN if settings.plan and settings.plan.is_dir() else settings.plan
        )
        settings.start.require()
        checkpoint = read_checkpoint(model)
        # The model's own prompt wins over the data set's, since it knows no other.
        recorded = [checkpoint.origin if checkpoint else None]
        recorded += [self.corpus.origin.problems_only()] if self.corpus else []
        name = self.corpus.origin.task if self.corpus else settings.task
        self.origin, self.task = resolve(recorded, name, settings.task_options, model)
        self.knows_task = bool(checkpoint and checkpoint.origin.is_for(self.origin.task))
        self.trace_format = self.origin.steps_format(self.task)
        if self.trace_format.tree_mode:
            raise UserError("GRPO trains one reply at a time, so it cannot start from tree mode")
        if self.trace_format.trace == "direct" and settings.guidance != "none":
            raise UserError("a direct model writes no steps, so it can take no guidance")

    def hashes(self) -> dict[str, str]:
        hashes = self.corpus.hashes() if self.corpus else source_hashes(self.task, draws=True)
        hashes |= {"plan": file_hash(self.plan)} if self.plan else {}
        return {"model": model_hash(self.settings.model_name_or_path), **hashes}

    def require(self, found: int, per_step: int) -> None:
        if found < per_step:
            kind = "hard problems" if self.settings.only_hard else "problems"
            raise UserError(f"one step needs {per_step} {kind}, and there are only {found}")

    def _split(self, split: str, count: int | None) -> list[Any]:
        if self.corpus:
            return list(self.corpus.problems(split))[:count]
        size = self.task.split_sizes().get(split, 0)
        size = size if count is None else count if split == "train" else min(count, size)
        check_count(self.task, split, size)
        return [p for p, _ in split_problems(self.task, split, self.settings.seed, range(size))]

    def validation(self) -> list[Any]:
        return self._split("validation", self.settings.validation_count)

    def training(self) -> list[tuple[Any, Row | None]]:
        """Each problem, with its row of the plan if there is one."""
        if not self.plan:
            return [(problem, None) for problem in self._split("train", self.settings.count)]
        rows: list[tuple[Any, Row | None]] = []
        for where, row in read_rows(self.plan):
            steps = [row.get("guidance_steps") or 0, *row.get("curriculum", [None])]
            if "in_reach" not in row or any(type(n) is not int or n < 0 for n in steps):
                raise UserError(f"{where}: expected a row of the plan that `secot probe` writes")
            split = str(row.get("split", "train"))
            if split in self.task.split_sizes() and side_of(split) != "train":
                raise UserError(f"{where}: this problem is from the {split} split; probe train")
            rows.append((parse_problem(self.task, row.get("problem"), where), row))
        return rows[: self.settings.count]
