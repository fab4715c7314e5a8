"""Tree of Thoughts (Yao et al. 2023), breadth first. The model proposes and values every state.

It gives one answer, from the best finished path. Yao's 74% on Game of 24 counts any of five.
"""

from collections.abc import Sequence
from random import Random
from typing import Literal

from pydantic import Field

from secot.decoding.driver import Search, together
from secot.decoding.greedy import Answer, answer_of
from secot.decoding.stepper import Chain, Stepper
from secot.engines.base import Request
from secot.files import stable_hash
from secot.models.codec import Ids
from secot.settings import Settings
from secot.tasks.base import Message

VALUES = {"sure": 20, "likely": 1, "impossible": 0.001}
_QUESTION = "Can these steps lead to a correct solution? Reply with sure, likely or impossible."


class ThoughtSettings(Settings):
    breadth: int = Field(default=5, ge=1)
    proposals: int = Field(default=5, ge=1)
    """Samples of the next step, for each state."""
    value_samples: int = Field(default=3, ge=1)
    value: Literal["judge", "likelihood"] | None = None
    """judge asks the model. likelihood ranks by its log-probability, and is the default for a
    model trained from scratch, which has never seen the question."""
    max_depth: int = Field(default=80, ge=1)
    step_tokens: int = Field(default=96, ge=1)


def tree_of_thoughts(
    stepper: Stepper,
    problem: Sequence[Message],
    prompt: Ids,
    settings: ThoughtSettings,
    max_tokens: int,
    seed: int,
) -> Search[Answer]:
    codec = stepper.codec
    beam: dict[Chain, float] = {(): 0}
    finished: dict[Chain, float] = {}
    for _ in range(settings.max_depth):
        growing = [path for path in beam if not path or path[-1].status == "live"]
        found = yield from together(
            [stepper.propose(prompt, path, settings.proposals, seed) for path in growing]
        )
        # Among equal values, the step that was proposed more often goes first.
        counts = {
            (*path, branch): proposals.counts[stepper.task.meaning(branch.action)]
            for path, proposals in zip(growing, found, strict=True)
            for branch in proposals.branches
            if branch.status != "dead"
        }
        paths = sorted(counts, key=lambda path: -counts[path])
        if not paths:
            break
        if settings.value == "likelihood":
            steps = yield from stepper.likelihoods(prompt, paths)
            values = [beam[path[:-1]] + step for path, step in zip(paths, steps, strict=True)]
        else:
            random = Random(stable_hash(seed, len(paths[0])))
            choices = yield from stepper.judge(problem, paths, _QUESTION, list(VALUES))
            weights, draws = list(VALUES.values()), settings.value_samples
            values = [sum(random.choices(weights, odds, k=draws)) for odds in choices]
        ranked = sorted(zip(paths, values, strict=True), key=lambda pair: -pair[1])
        beam = dict(ranked[: settings.breadth])
        finished |= {path: value for path, value in beam.items() if path[-1].status == "goal"}
        if finished and max(finished.values()) >= max(beam.values()):
            break
    best = finished or beam
    text = stepper.closed(max(best, key=best.__getitem__))
    prefill = codec.encode(text)
    [ids] = yield [Request(prompt, prefill, max_tokens - len(prefill), codec.stop_ids)]
    return answer_of(codec, ids, before=text)._replace(tokens=len(prefill) + len(ids))
