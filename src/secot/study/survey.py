"""The models and problems of a study's steps, before any has run.

Every model's config and tokenizer is read, and a sample of each step's problems gives the lengths.
"""

import copy
import math
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from secot.data.examples import as_turns
from secot.data.settings import split_sizes
from secot.data.splits import split_problems
from secot.errors import UserError
from secot.evaluation.room import solver_trace
from secot.evaluation.setup import drawn_sizes
from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint
from secot.planning.shape import Shape
from secot.records.origin import Origin, resolve
from secot.records.rounds import BEST
from secot.study.steps import Step
from secot.tasks import load_task, read_problems
from secot.tasks.base import Task
from secot.traces.format import TraceFormat
from secot.training.corpus import Corpus

_SAMPLE = 24


class PlannedModel(NamedTuple):
    """A checkpoint, whether or not it exists yet."""

    shape: Shape
    codec: Codec
    origin: Origin | None = None
    """None if secot has not trained it."""

    @property
    def knows_traces(self) -> bool:
        return bool(self.origin and self.origin.format)


class Measured(NamedTuple):
    prompts: list[int]
    replies: list[int]
    depth: float
    """The mean number of steps in a solution."""
    problems: list[Any]


class Survey:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.by_folder = {str(step.folder): step for step in steps}
        self.made_by = cache(self._trained_model)
        self._published = cache(self._published_model)
        self._drawn: dict[str, list[Any]] = {}

    # Models.

    def model(self, name: str, trust_remote_code: bool) -> PlannedModel:
        path = Path(name)
        if path.name == BEST and (choice := self.by_folder.get(str(path.parent))):
            return self.model(choice.values["model"], trust_remote_code)
        step = self.by_folder.get(name) or self.by_folder.get(str(path.parent.parent))
        return self.made_by(step) if step else self._published(name, trust_remote_code)

    def _published_model(self, name: str, trust_remote_code: bool) -> PlannedModel:
        from secot.models.attention import model_config

        shape = Shape.of(model_config(name, trust_remote_code), trust_remote_code)
        checkpoint, codec = read_checkpoint(name), Codec.load(name, trust_remote_code)
        return PlannedModel(shape, codec, checkpoint.origin if checkpoint else None)

    def _start_of(self, step: Step) -> PlannedModel:
        from secot.models.attention import supported_config

        settings = step.settings()
        name = settings.model_name_or_path
        if not settings.start.has_weights:
            task, trace_format, problems, _ = self.training_data(settings)
            texts = (
                [*(turn["content"] for turn in task.prompt(p)), solver_trace(task, p, trace_format)]
                for p in problems
            )
            codec, _ = settings.start.codec(task, texts)
            return PlannedModel(Shape.of(settings.start.config(codec)), codec)
        if not any(Path(name).is_relative_to(n.folder) for n in step.needs):
            supported_config(name, settings.trust_remote_code)
        return self.model(name, settings.trust_remote_code)

    def _trained_model(self, step: Step) -> PlannedModel:
        settings, start = step.settings(), self._start_of(step)
        if step.kind == "grpo":
            origin, _ = resolve([start.origin], settings.task, settings.task_options)
            return start._replace(origin=origin)
        task, trace_format, _, _ = self.training_data(settings)
        options = task.options.model_dump(mode="json")
        origin = Origin(task=settings.task, task_options=options, format=trace_format)
        return PlannedModel(start.shape, self._marked(start.codec), origin)

    @staticmethod
    @cache
    def _marked(codec: Codec) -> Codec:
        return Codec(copy.deepcopy(codec.tokenizer), codec.stop_ids).with_markers()

    # Problems.

    def problems(self, task: Task[Any], split: str, count: int) -> list[Any]:
        key = f"{type(task)} {task.options} {split} {min(count, _SAMPLE)}"
        if key not in self._drawn:
            drawn = split_problems(task, split, 0, range(min(count, _SAMPLE)))
            self._drawn[key] = [problem for problem, _ in drawn]
        return self._drawn[key]

    def training_data(self, settings: Any) -> tuple[Task[Any], TraceFormat, list[Any], int]:
        """The task, the format, a sample of the problems, and their number."""
        if not (step := self.by_folder.get(str(settings.dataset_name))):
            corpus = Corpus.open(settings.dataset_name, settings.task)
            problems = list(islice(corpus.problems("train"), _SAMPLE))
            return (
                corpus.task,
                corpus.trace_format,
                problems,
                corpus.card.splits["train"].count,
            )
        if step.kind == "round":  # At most: every problem has an accepted sample.
            own = step.settings()
            _, task, trace_format, problems = self.round_sample(own)
            return (
                task,
                trace_format,
                problems,
                round(own.count * (1 + own.replay * bool(own.earlier))),
            )
        data = step.settings()
        task = load_task(data.task, data.task_options)
        sizes = split_sizes(data, task)
        if "train" not in sizes:
            raise UserError("its data set has no train split")
        problems, count = self.split(task, data.file, "train", sizes["train"])
        return task, data.resolve(task), problems, count

    def split(
        self, task: Task[Any], file: Path | None, split: str, size: int | None
    ) -> tuple[list[Any], int]:
        if file is None:
            assert size is not None
            return self.problems(task, split, size), size
        problems = [problem for _, problem in islice(read_problems(task, file), size)]
        return problems[:: math.ceil(len(problems) / _SAMPLE) or 1], len(problems)

    def measured(
        self,
        codec: Codec,
        task: Task[Any],
        trace_format: TraceFormat,
        problems: list[Any],
        shots: int = 0,
    ) -> Measured:
        examples = (
            as_turns(task, self.problems(task, "train", shots), trace_format) if shots else []
        )
        prompts = [len(codec.prompt_ids([*examples, *task.prompt(p)])) for p in problems]
        traces = codec.encode_all(
            [solver_trace(task, problem, trace_format) for problem in problems]
        )
        solved = [problem for problem, ids in zip(problems, traces, strict=True) if ids]
        depth = fmean(
            [len(task.gold(problem, trace_format.search_direction)) for problem in solved] or [1]
        )
        return Measured(prompts, [len(ids) + 1 for ids in traces], depth, problems)

    def round_sample(self, settings: Any) -> tuple[PlannedModel, Task[Any], TraceFormat, list[Any]]:
        """Where the rounds will sample is not known, so the test split stands for it."""
        model = self.model(settings.model, settings.trust_remote_code)
        origin, task = resolve([model.origin], settings.task, settings.task_options)
        split = "test" if task.pool("train") is None else "train"
        problems, _ = self.split(
            task, settings.problems, split, None if settings.problems else _SAMPLE
        )
        return model, task, origin.steps_format(task), problems

    def answered(
        self, settings: Any, splits: list[str] | None, untrained_shots: int
    ) -> tuple[PlannedModel, Task[Any], TraceFormat, list[tuple[Measured, int]]]:
        """For each set of problems that a model answers, a sample and their number."""
        model = self.model(settings.model, settings.trust_remote_code)
        origin, task = resolve([model.origin], settings.task, settings.task_options)
        model, trace_format = (
            model._replace(origin=origin),
            origin.steps_format(task, settings.trace),
        )
        shots = (
            (0 if origin.format else untrained_shots) if settings.shots is None else settings.shots
        )
        sets = [
            self.split(task, None, split, size)
            for split, size in drawn_sizes(settings, task, splits).items()
        ]
        if settings.problems:
            sets.append(self.split(task, settings.problems, "", settings.count))
        if not any(count for _, count in sets):
            raise UserError("sizes: every split is empty")
        samples = [
            (self.measured(model.codec, task, trace_format, problems, shots), count)
            for problems, count in sets
            if count
        ]
        return model, task, trace_format, samples
