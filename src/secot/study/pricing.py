"""What each step of a study costs in GPU hours and disk, before any has run.

Every model's config and tokenizer is read, and a sample of each step's problems gives the lengths.
The rest is formulas for an A100: see `planning/speed.py` and `training/costs.py`.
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
from secot.evaluation.room import room_for, solver_trace
from secot.evaluation.setup import drawn_sizes
from secot.files import read_rows
from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint
from secot.planning import speed
from secot.planning.shape import Shape
from secot.planning.speed import Card
from secot.records.origin import Origin, resolve
from secot.records.rounds import BEST
from secot.self_training.problems import Problems
from secot.study.steps import Step
from secot.tasks import load_task, read_problems
from secot.tasks.base import Task
from secot.traces.format import STEP_END, TraceFormat
from secot.training.corpus import Corpus
from secot.training.costs import Hardware, Lengths, Workload, rollout_sample

_SAMPLE = 24
_BYTES_PER_TOKEN = 3
"""Of text in a JSONL file."""
_BLOCK_TOKENS = 50
_STEP_TOKENS = 30
"""Of one proposed step, in a search."""


class Price(NamedTuple):
    gpus: int = 0
    phases: dict[str, float] = {}  # noqa: RUF012
    """Seconds of wall time."""
    disk: float = 0
    """Bytes, at the most."""
    kept: float = 0
    host_memory: float | None = None
    least_gpu_memory: float = 0
    stop_seconds: float = 0
    """From a request to stop until the work is saved."""
    cannot_fit: float | None = None
    """The share of an evaluation's sample whose solver's trace has no room."""

    @property
    def hours(self) -> float:
        return sum(self.phases.values()) / 3600


class _Model(NamedTuple):
    """A checkpoint, whether or not it exists yet."""

    shape: Shape
    codec: Codec
    origin: Origin | None = None
    """None if secot has not trained it."""

    @property
    def knows_traces(self) -> bool:
        return bool(self.origin and self.origin.format)


class _Sample(NamedTuple):
    prompts: list[int]
    replies: list[int]
    depth: float
    """The mean number of steps in a solution."""
    problems: list[Any]


class Pricer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.by_folder = {str(step.folder): step for step in steps}
        self.price = cache(self._price)
        self._made_by = cache(self._trained_model)
        self._published = cache(self._published_model)
        self._drawn: dict[str, list[Any]] = {}

    def _price(self, step: Step) -> Price:
        if step.kind == "report":
            return Price()
        try:
            return getattr(self, f"_{step.kind}")(step, step.settings())
        except UserError as error:
            raise UserError(f"{step.link}: {error}") from None

    # Models.

    def _model(self, name: str, trust_remote_code: bool) -> _Model:
        path = Path(name)
        if path.name == BEST and (choice := self.by_folder.get(str(path.parent))):
            return self._model(choice.values["model"], trust_remote_code)
        step = self.by_folder.get(name) or self.by_folder.get(str(path.parent.parent))
        return self._made_by(step) if step else self._published(name, trust_remote_code)

    def _published_model(self, name: str, trust_remote_code: bool) -> _Model:
        from secot.models.attention import model_config

        shape = Shape.of(model_config(name, trust_remote_code), trust_remote_code)
        checkpoint, codec = read_checkpoint(name), Codec.load(name, trust_remote_code)
        return _Model(shape, codec, checkpoint.origin if checkpoint else None)

    def _start_of(self, step: Step) -> _Model:
        from secot.models.attention import supported_config

        settings = step.settings()
        name = settings.model_name_or_path
        if not settings.start.has_weights:
            task, trace_format, problems, _ = self._training_data(settings)
            texts = (
                [*(turn["content"] for turn in task.prompt(p)), solver_trace(task, p, trace_format)]
                for p in problems
            )
            codec, _ = settings.start.codec(task, texts)
            return _Model(Shape.of(settings.start.config(codec)), codec)
        if not any(Path(name).is_relative_to(n.folder) for n in step.needs):
            supported_config(name, settings.trust_remote_code)
        return self._model(name, settings.trust_remote_code)

    def _trained_model(self, step: Step) -> _Model:
        settings, start = step.settings(), self._start_of(step)
        if step.kind == "grpo":
            origin, _ = resolve([start.origin], settings.task, settings.task_options)
            return start._replace(origin=origin)
        task, trace_format, _, _ = self._training_data(settings)
        options = task.options.model_dump(mode="json")
        origin = Origin(task=settings.task, task_options=options, format=trace_format)
        return _Model(start.shape, self._marked(start.codec), origin)

    @staticmethod
    @cache
    def _marked(codec: Codec) -> Codec:
        return Codec(copy.deepcopy(codec.tokenizer), codec.stop_ids).with_markers()

    # Problems.

    def _problems(self, task: Task[Any], split: str, count: int) -> list[Any]:
        key = f"{type(task)} {task.options} {split} {min(count, _SAMPLE)}"
        if key not in self._drawn:
            drawn = split_problems(task, split, 0, range(min(count, _SAMPLE)))
            self._drawn[key] = [problem for problem, _ in drawn]
        return self._drawn[key]

    def _training_data(self, settings: Any) -> tuple[Task[Any], TraceFormat, list[Any], int]:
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
            _, task, trace_format, problems = self._round_sample(own)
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
        problems, count = self._split(task, data.file, "train", sizes["train"])
        return task, data.resolve(task), problems, count

    def _split(
        self, task: Task[Any], file: Path | None, split: str, size: int | None
    ) -> tuple[list[Any], int]:
        if file is None:
            assert size is not None
            return self._problems(task, split, size), size
        problems = [problem for _, problem in islice(read_problems(task, file), size)]
        return problems[:: math.ceil(len(problems) / _SAMPLE) or 1], len(problems)

    def _measured(
        self,
        codec: Codec,
        task: Task[Any],
        trace_format: TraceFormat,
        problems: list[Any],
        shots: int = 0,
    ) -> _Sample:
        examples = (
            as_turns(task, self._problems(task, "train", shots), trace_format) if shots else []
        )
        prompts = [len(codec.prompt_ids([*examples, *task.prompt(p)])) for p in problems]
        traces = codec.encode_all(
            [solver_trace(task, problem, trace_format) for problem in problems]
        )
        solved = [problem for problem, ids in zip(problems, traces, strict=True) if ids]
        depth = fmean(
            [len(task.gold(problem, trace_format.search_direction)) for problem in solved] or [1]
        )
        return _Sample(prompts, [len(ids) + 1 for ids in traces], depth, problems)

    def _round_sample(self, settings: Any) -> tuple[_Model, Task[Any], TraceFormat, list[Any]]:
        """Where the rounds will sample is not known, so the test split stands for it."""
        model = self._model(settings.model, settings.trust_remote_code)
        origin, task = resolve([model.origin], settings.task, settings.task_options)
        split = "test" if task.pool("train") is None else "train"
        problems, _ = self._split(
            task, settings.problems, split, None if settings.problems else _SAMPLE
        )
        return model, task, origin.steps_format(task), problems

    # Steps.

    def _data(self, step: Step, settings: Any) -> Price:
        task = load_task(settings.task, settings.task_options)
        trace_format, disk, seconds = settings.resolve(task), 0.0, 0.0
        model = settings.proposer and self._model(settings.proposer, settings.trust_remote_code)
        for split, size in split_sizes(settings, task).items():
            problems, count = self._split(task, settings.file, split, size)
            texts = [
                f"{task.prompt(p)}{task.dump(p)}{solver_trace(task, p, trace_format)}"
                for p in problems
            ]
            disk += count * fmean(map(len, texts or [""]))
            if model and problems:
                sample = self._measured(model.codec, task, _cot(task), problems, shots=2)
                branches = settings.beam, settings.branches
                seconds += _search_seconds(step, settings, model, sample, count, *branches)
        if not model:
            return Price(step.resources.gpus, {}, disk, disk)
        return _engine_price(step, model, seconds, disk)

    def _sft(self, step: Step, settings: Any) -> Price:
        model = self._made_by(step)
        task, trace_format, problems, count = self._training_data(settings)
        sample = self._measured(model.codec, task, trace_format, problems)
        replies: list[float] = list(sample.replies)
        if settings.max_blocks:
            blocks = [
                solver_trace(task, problem, trace_format).count(STEP_END) for problem in problems
            ]
            shares = (min(1, settings.max_blocks / max(1, number)) for number in blocks)
            replies = [reply * share for reply, share in zip(replies, shares, strict=True)]
        lengths = Lengths(fmean(sample.prompts), replies, trace_format.tree_mode)
        return _training_price(step, settings, model.shape, count, lengths)

    def _grpo(self, step: Step, settings: Any) -> Price:
        model = self._made_by(step)
        origin, task = resolve([model.origin], settings.task)
        count = settings.count or task.split_sizes()["train"]
        if settings.dataset_name:
            count = min(count, self._training_data(settings)[3])
        elif probe := self.by_folder.get(str(settings.plan)):
            count = min(count, probe.settings().count or count)
        elif settings.plan and settings.plan.is_file():
            count = min(count, sum(1 for _ in read_rows(settings.plan)))
        trace_format = origin.steps_format(task)
        sample = self._measured(
            model.codec, task, trace_format, self._problems(task, "train", count)
        )
        budget = settings.trainer_value("max_completion_length")
        replies = rollout_sample(sample.replies, budget, model.knows_traces)
        lengths = Lengths(fmean(sample.prompts), replies)
        return _training_price(step, settings, model.shape, count, lengths)

    def _answered(
        self, settings: Any, splits: list[str] | None, untrained_shots: int
    ) -> tuple[_Model, Task[Any], TraceFormat, list[tuple[_Sample, int]]]:
        """For each set of problems that a model answers, a sample and their number."""
        model = self._model(settings.model, settings.trust_remote_code)
        origin, task = resolve([model.origin], settings.task, settings.task_options)
        model, trace_format = (
            model._replace(origin=origin),
            origin.steps_format(task, settings.trace),
        )
        shots = (
            (0 if origin.format else untrained_shots) if settings.shots is None else settings.shots
        )
        sets = [
            self._split(task, None, split, size)
            for split, size in drawn_sizes(settings, task, splits).items()
        ]
        if settings.problems:
            sets.append(self._split(task, settings.problems, "", settings.count))
        if not any(count for _, count in sets):
            raise UserError("sizes: every split is empty")
        samples = [
            (self._measured(model.codec, task, trace_format, problems, shots), count)
            for problems, count in sets
            if count
        ]
        return model, task, trace_format, samples

    def _eval(self, step: Step, settings: Any) -> Price:
        if settings.engine == "chat":  # The model runs elsewhere.
            return Price(step.resources.gpus)
        searches = settings.method == "tot"
        model, task, trace_format, sets = self._answered(settings, None, 2 if searches else 0)
        context = settings.vllm_args.get("max_model_len") or model.shape.context
        limits = settings.limits(context, trace_format.tree_mode)
        attempts = settings.answers_each
        seconds = disk = misfits = 0.0
        for sample, count in sets:
            prompt = fmean(sample.prompts)
            rooms = [
                room_for(model.codec, task, problem, trace_format, tokens, limits)
                for problem, tokens in zip(sample.problems, sample.prompts, strict=True)
            ]
            misfits += count * fmean(room.fits is False for room in rooms)
            budget = max(1, *(room.budget for room in rooms))
            replies = rollout_sample(sample.replies, budget, model.knows_traces)
            disk += count * attempts * (prompt + fmean(replies)) * _BYTES_PER_TOKEN
            if searches:
                branches = settings.tot.breadth, settings.tot.proposals
                seconds += _search_seconds(step, settings, model, sample, count, *branches)
            elif trace_format.tree_mode:  # Blocks are short, and share their prompt's cache.
                blocks = count * fmean(replies) / _BLOCK_TOKENS
                seconds += _seconds(step, settings, model, blocks, 0, [_BLOCK_TOKENS])
            else:
                seconds += _seconds(step, settings, model, count * attempts, prompt, replies)
        price = _engine_price(step, model, seconds, disk)
        return price._replace(cannot_fit=misfits / sum(count for _, count in sets))

    def _round(self, step: Step, settings: Any) -> Price:
        model, task, trace_format, problems = self._round_sample(settings)
        sample = self._measured(model.codec, task, trace_format, problems, settings.shots or 0)
        budget = settings.greedy().budget(trace_format.tree_mode)
        replies = rollout_sample(sample.replies, budget, model.knows_traces)
        prompt, count = fmean(sample.prompts), 0 if settings.last else settings.count
        sizes = Problems(task, settings)
        validation = len(sizes.sizes) * settings.validation_each(bool(sizes.axes))
        answers = validation + count * settings.samples_each(trace_format.tree_mode)
        seconds = _seconds(step, settings, model, answers, prompt, replies)
        disk = count * (2 + settings.replay) * (prompt + fmean(replies)) * _BYTES_PER_TOKEN
        return _engine_price(step, model, seconds, disk)

    def _probe(self, step: Step, settings: Any) -> Price:
        model, _, _, sets = self._answered(settings, ["train"], 2)
        seconds = disk = 0.0
        for sample, count in sets:
            stages = sample.depth + len(settings.temperatures)
            rare = settings.rare_effort * settings.rare_repeats * sample.depth
            replies = rollout_sample(sample.replies, settings.max_new_tokens, model.knows_traces)
            rollouts = count * (stages * settings.rollouts + rare)
            seconds += _seconds(step, settings, model, rollouts, 0, replies)
            disk += count * stages * 1000
        return _engine_price(step, model, seconds, disk)


def _cot(task: Task[Any]) -> TraceFormat:
    return TraceFormat(trace="cot").resolve(task)


def _seconds(
    step: Step, settings: Any, model: _Model, count: float, prompt: float, replies: Sequence[float]
) -> float:
    gpus, card = settings.vllm_args.get("tensor_parallel_size", 1), Card(step.resources.gpu_gib)
    return speed.generation_seconds(
        model.shape, card, count / settings.shards, prompt, replies, gpus
    )


def _search_seconds(
    step: Step, settings: Any, model: _Model, sample: _Sample, count: int, beam: int, proposals: int
) -> float:
    """At each depth, every state of the beam gets its proposals, and about half are judged."""
    states = count * sample.depth * beam
    proposing = _seconds(step, settings, model, states * proposals, 0, [_STEP_TOKENS])
    # A question about a path shares the problem with the others, and then goes its own way.
    question = sample.depth * _STEP_TOKENS / 4 + _STEP_TOKENS
    reading = _seconds(step, settings, model, 2 * count, fmean(sample.prompts), [1])
    return (
        proposing + reading + _seconds(step, settings, model, states * proposals / 2, question, [1])
    )


def _engine_price(step: Step, model: _Model, seconds: float, disk: float) -> Price:
    phases = {"start": speed.engine_start_seconds(model.shape), "answers": seconds}
    return Price(max(step.resources.gpus, 1), phases, disk, disk)


def _training_price(step: Step, settings: Any, shape: Shape, count: int, lengths: Lengths) -> Price:
    from secot.models.packing import Continuation, Family
    from secot.training.footprint import Footprint

    resources = step.resources
    hardware = Hardware(
        resources.processes, max(resources.gpus, 1), resources.sharding, Card(resources.gpu_gib)
    )
    workload = Workload(settings, hardware, shape, count, lengths, new_rows=step.kind == "sft")
    longest = Family([0] * round(lengths.prompt), [Continuation([0] * round(max(lengths.replies)))])
    return Price(
        hardware.gpus,
        workload.seconds,
        workload.disk_bytes,
        workload.kept_bytes,
        workload.host_bytes,
        Footprint(workload, None, longest).least_bytes(),
        stop_seconds=workload.step_seconds + workload.save_seconds,
    )
