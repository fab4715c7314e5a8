"""What each step of a study costs in GPU hours and disk, before any has run.

`survey.py` gives the shapes and lengths. The rest is formulas for an A100: see `planning/speed.py`
and `training/costs.py`.
"""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from secot.data.settings import split_sizes
from secot.errors import UserError
from secot.evaluation.room import room_for, solver_trace
from secot.files import read_rows
from secot.planning import speed
from secot.planning.shape import Shape
from secot.planning.speed import Card
from secot.records.origin import resolve
from secot.self_training.problems import Problems
from secot.study.steps import Step
from secot.study.survey import Measured, PlannedModel, Survey
from secot.tasks import load_task
from secot.tasks.base import Task
from secot.traces.format import STEP_END, TraceFormat
from secot.training.costs import Hardware, Lengths, Workload, rollout_sample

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


class Pricer:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.survey = Survey(steps)
        self.price = cache(self._price)

    def _price(self, step: Step) -> Price:
        if step.kind == "report":
            return Price()
        try:
            return getattr(self, f"_{step.kind}")(step, step.settings())
        except UserError as error:
            raise UserError(f"{step.link}: {error}") from None

    def _data(self, step: Step, settings: Any) -> Price:
        task = load_task(settings.task, settings.task_options)
        trace_format, disk, seconds = settings.resolve(task), 0.0, 0.0
        model = settings.proposer and self.survey.model(
            settings.proposer, settings.trust_remote_code
        )
        for split, size in split_sizes(settings, task).items():
            problems, count = self.survey.split(task, settings.file, split, size)
            texts = [
                f"{task.prompt(p)}{task.dump(p)}{solver_trace(task, p, trace_format)}"
                for p in problems
            ]
            disk += count * fmean(map(len, texts or [""]))
            if model and problems:
                sample = self.survey.measured(model.codec, task, _cot(task), problems, shots=2)
                branches = settings.beam, settings.branches
                seconds += _search_seconds(step, settings, model, sample, count, *branches)
        if not model:
            return Price(step.resources.gpus, {}, disk, disk)
        return _engine_price(step, model, seconds, disk)

    def _sft(self, step: Step, settings: Any) -> Price:
        model = self.survey.made_by(step)
        task, trace_format, problems, count = self.survey.training_data(settings)
        sample = self.survey.measured(model.codec, task, trace_format, problems)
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
        model = self.survey.made_by(step)
        origin, task = resolve([model.origin], settings.task)
        count = settings.count or task.split_sizes()["train"]
        if settings.dataset_name:
            count = min(count, self.survey.training_data(settings)[3])
        elif probe := self.survey.by_folder.get(str(settings.plan)):
            count = min(count, probe.settings().count or count)
        elif settings.plan and settings.plan.is_file():
            count = min(count, sum(1 for _ in read_rows(settings.plan)))
        trace_format = origin.steps_format(task)
        sample = self.survey.measured(
            model.codec, task, trace_format, self.survey.problems(task, "train", count)
        )
        budget = settings.trainer_value("max_completion_length")
        replies = rollout_sample(sample.replies, budget, model.knows_traces)
        lengths = Lengths(fmean(sample.prompts), replies)
        return _training_price(step, settings, model.shape, count, lengths)

    def _eval(self, step: Step, settings: Any) -> Price:
        if settings.engine == "chat":  # The model runs elsewhere.
            return Price(step.resources.gpus)
        searches = settings.method == "tot"
        model, task, trace_format, sets = self.survey.answered(settings, None, 2 if searches else 0)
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
        model, task, trace_format, problems = self.survey.round_sample(settings)
        sample = self.survey.measured(
            model.codec, task, trace_format, problems, settings.shots or 0
        )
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
        model, _, _, sets = self.survey.answered(settings, ["train"], 2)
        seconds = disk = 0.0
        for sample, count in sets:
            depth = min(sample.depth, settings.max_guidance_steps or sample.depth)
            stages = depth + len(settings.temperatures)
            rare = settings.rare_effort * settings.rare_repeats * depth
            replies = rollout_sample(sample.replies, settings.max_new_tokens, model.knows_traces)
            rollouts = count * (stages * settings.rollouts + rare)
            seconds += _seconds(step, settings, model, rollouts, 0, replies)
            disk += count * stages * 1000
        return _engine_price(step, model, seconds, disk)


def _cot(task: Task[Any]) -> TraceFormat:
    return TraceFormat(trace="cot").resolve(task)


def _seconds(
    step: Step,
    settings: Any,
    model: PlannedModel,
    count: float,
    prompt: float,
    replies: Sequence[float],
) -> float:
    gpus, card = settings.vllm_args.get("tensor_parallel_size", 1), Card(step.resources.gpu_gib)
    return speed.generation_seconds(
        model.shape, card, count / settings.shards, prompt, replies, gpus
    )


def _search_seconds(
    step: Step,
    settings: Any,
    model: PlannedModel,
    sample: Measured,
    count: int,
    beam: int,
    proposals: int,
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


def _engine_price(step: Step, model: PlannedModel, seconds: float, disk: float) -> Price:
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
