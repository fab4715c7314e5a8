"""Whether a method's score can be believed, and the likely cause where it is poor.

These are rules of thumb on the saved records. `docs/report.md` states each threshold.
"""

import math
from collections import Counter
from statistics import fmean
from typing import Any, Literal, NamedTuple

from secot.records.evaluation import CUT_OFF, Sample
from secot.records.rate import Rate
from secot.records.run_record import RunRecord
from secot.reporting.results import Method, Result, is_correct
from secot.scratch import hook
from secot.tasks.base import UNPARSABLE, Task

GOOD = 0.9
"""The success from which a range counts as learned, and under which a score is explained."""
POOR = 0.5
_CONVERGED, _LOSS_FALL, _LOSS_RISE, _REWARD_RISE = 0.98, 0.1, 2, 0.05
_ENOUGH_PROBLEMS, _MANY_EPOCHS = 30, 2


class Learning(NamedTuple):
    answer: Literal["yes", "partly", "no", "too few problems", "unknown"]
    rate: Rate | None = None
    """On test problems inside the training range or, without any, on validation problems."""

    @property
    def falls_short(self) -> bool:
        return self.answer in ("partly", "no")


def learning(method: Method) -> Learning:
    """Did the model learn the problems that it was trained on?"""
    checkpoint = method.summary.procedure.checkpoint
    if checkpoint is None:
        return Learning("unknown")
    rate = method.success("inside" if method.summary.origin.training_range else "mix")
    tested = [point for point in checkpoint.validation if point.step == checkpoint.step]
    if not rate.count and tested:
        rate = Rate.of(tested[0].dump() | {"correct": tested[0].rate * tested[0].count})
    if rate.rate is None or rate.high is None:
        return Learning("unknown")
    if rate.rate >= GOOD:
        return Learning("yes", rate)
    if rate.high >= GOOD and rate.count < _ENOUGH_PROBLEMS:
        return Learning("too few problems", rate)
    return Learning("partly" if rate.rate >= POOR else "no", rate)


class Convergence(NamedTuple):
    answer: Literal[
        "converged", "still improving", "overfitting", "got worse", "levelled off", "unknown"
    ]
    evidence: str = ""


def convergence(method: Method) -> Convergence:
    """Of the seed that gives most cause for doubt."""
    doubts = ("got worse", "overfitting", "still improving", "levelled off", "converged", "unknown")
    return min(map(_convergence, method.results), key=lambda seed: doubts.index(seed.answer))


def _convergence(result: Result) -> Convergence:
    checkpoint, training = result.summary.procedure.checkpoint, result.summary.procedure.training
    evidence, improving, validation_stalled = [], False, False
    if checkpoint and checkpoint.is_its_start:
        start, last = checkpoint.validation[0], checkpoint.validation[-1]
        change = f"validation {start.rate:.0%} at the start, and {last.rate:.0%} at the end"
        return Convergence("got worse" if last.high < start.low else "levelled off", change)
    if checkpoint and len(checkpoint.validation) > 1:
        before, last = checkpoint.validation[-2:]
        evidence.append(f"validation {before.rate:.0%} to {last.rate:.0%}")
        if last.rate >= _CONVERGED:
            return Convergence("converged", evidence[0])
        if last.high < before.low:
            return Convergence("got worse", evidence[0])
        improving = last.rate > before.high
        validation_stalled = last.rate <= before.rate and last.rate < GOOD
    curve = training.curve if training else []
    rewards = [point.reward for point in curve if point.reward is not None]
    values = rewards or [point.loss for point in curve if point.loss is not None]
    if (quarter := len(values) // 4) > 0:
        third, fourth = fmean(values[-2 * quarter : -quarter]), fmean(values[-quarter:])
        evidence.append(f"{'reward' if rewards else 'loss'} {third:.2g} to {fourth:.2g}")
        if not math.isfinite(fourth) or (not rewards and fourth > _LOSS_RISE * third):
            return Convergence("got worse", ", ".join(evidence))
        improving |= fourth > third + _REWARD_RISE if rewards else fourth < third * (1 - _LOSS_FALL)
    if not improving and not quarter:  # Too little was logged to call anything level.
        return Convergence("unknown", ", ".join(evidence))
    if improving and validation_stalled and _epochs(result) > _MANY_EPOCHS:
        return Convergence("overfitting", ", ".join(evidence))
    return Convergence("still improving" if improving else "levelled off", ", ".join(evidence))


def _epochs(result: Result) -> float:
    """0 if unknown."""
    checkpoint, training = result.summary.procedure.checkpoint, result.summary.procedure.training
    if not (checkpoint and checkpoint.examples and training):
        return 0
    return training.course.steps * (training.course.examples_per_step or 0) / checkpoint.examples


def augmentations(method: Method, task: Task[Any] | None) -> list[str] | None:
    """None if unknown. Format version 1 has no such list, but its task options may tell."""
    origin = method.summary.origin
    if method.summary.procedure.checkpoint is None:
        return None
    if "augmentations" in origin.model_fields_set and method.summary.procedure.training:
        return origin.augmentations
    if origin.augmentations or not (task and (implied := hook.augmentations(task))):
        return origin.augmentations or None
    return [*implied[:-1], f"{implied[-1]} (all as its task options imply; no list is on record)"]


def diagnosis(method: Method) -> str | None:
    """The likely cause of a poor score and what to change; None if the score is good."""
    rates = [method.rate(is_correct), method.success("outside"), method.success("hardest")]
    if all(rate.rate is None or rate.rate >= GOOD for rate in rates):
        return None
    failed = [s for result in method.results for s in result.samples if not s.correct]

    def most(count: int) -> str:
        return f"{count:,} of its {len(failed):,} failures" if 2 * count >= len(failed) else ""

    if share := most(sum(sample.conditions.fits is False for sample in failed)):
        return (
            f"It ran out of room: {share} are on problems where even the solver's trace would not "
            "fit. Raise --max_new_tokens (--block_tokens in tree mode), or use a model with a "
            "longer context."
        )
    if (learned := learning(method)).falls_short and not method.summary.origin.training_range:
        solves = f"It solves {learned.rate} of problems like those it trained on."
        return f"{solves} {_how_to_learn(method)}"
    if learned.falls_short:
        return (
            f"It has {'only partly' if learned.answer == 'partly' else 'not'} learned its "
            f"training range, where it solves {learned.rate}. {_how_to_learn(method)}"
        )
    if share := most(sum(sample.failure == UNPARSABLE for sample in failed)):
        return (
            f"Its answers cannot be read: {share} have none in the form that the task asks for. "
            "Show the form with --shots, or fine-tune on it."
        )
    if share := most(sum(sample.failure == CUT_OFF for sample in failed)):
        has_ratio = RunRecord.read(method.results[0].folder).settings.get("budget_ratio")
        return (
            f"It does not finish: {share} were cut off. If the viewer shows them making progress, "
            f"raise --{'budget_ratio' if has_ratio else 'max_new_tokens'}; if they go in circles, "
            "a larger budget will not help."
        )
    return _wrong_steps(method, learned, failed)


def _how_to_learn(method: Method) -> str:
    converged = convergence(method)
    more = "more steps (--max_steps) and examples"
    larger = "a pretrained model" if method.summary.origin.from_scratch else "a larger model"
    if converged.answer == "still improving":
        return f"It was still improving when training ended, so try {more} first."
    if converged.answer == "got worse":
        return "It got worse towards the end, so try a lower learning rate."
    if converged.answer == "overfitting":
        return "It got better only on examples that it had seen before, so try more examples."
    if converged.answer == "levelled off":
        return (
            f"Training had levelled off, so try {larger}, more examples or another learning rate."
        )
    return f"Try {more}, or {larger}."


def _wrong_steps(method: Method, learned: Learning, failed: list[Sample]) -> str:
    kinds = Counter(sample.mistake.kind if sample.mistake else sample.failure for sample in failed)
    [(kind, count)] = kinds.most_common(1)
    commonest = f"The commonest first mistake is “{kind}” ({count:,} of {len(failed):,} failures)."
    if method.summary.procedure.checkpoint is None:
        return f"{commonest} No training is on record; fine-tuning on traces may help."
    if learned.answer != "yes":
        return f"{commonest} Test more problems inside its training range, to see if it learned it."
    if 2 * _failures_on_larger_problems(method, failed) < len(failed):
        return f"{commonest} Most of its failures are not on larger problems than it trained on."
    remedy = {"se-cot-tree": "", "se-cot": "tree mode (--trace se-cot-tree) or "}.get(
        method.trace or "", "search traces (--trace se-cot) or "
    )
    return (
        f"It learned its training range, but does not carry that to larger problems. {commonest} "
        f"Try {remedy}training on a wider range."
    )


def _failures_on_larger_problems(method: Method, failed: list[Sample]) -> int:
    limits = {axis: high for axis, (_, high) in method.training_range.items()}
    return sum(any(s.features[axis] > high for axis, high in limits.items()) for s in failed)
