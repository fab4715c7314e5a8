"""The benchmark of the probe: the I_eff of the guidance, and rollouts from each stage."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from secot.bench.inputs import Exam, Inputs
from secot.bench.peers import decoding
from secot.bench.peers.backends import ON_GPU, Backend
from secot.bench.sides import our_side, peer_sides
from secot.bench.timing import Case, Outcome, within_error
from secot.decoding.driver import Search, drive, together
from secot.engines.base import Engine, Query
from secot.reach.guidance import Guide
from secot.reach.rollouts import Walker

_ROLLOUTS = 32 if ON_GPU else 16


class _Probed(NamedTuple):
    i_eff: float
    solved: float
    """Over all stages."""


def _guides(exam: Exam) -> list[Guide]:
    setup = exam.setup
    return [Guide(setup.task, each, setup.trace_format, setup.codec) for each in exam.problems]


def _outcome(nats: list[float], solved: list[list[float]]) -> Outcome:
    """`solved` has a rate for each problem and stage. The first stage has no guidance."""
    over_all = fmean(rate for rates in solved for rate in rates)
    return Outcome(_Probed(fmean(nats), over_all), fmean(rates[0] for rates in solved))


def _nats(guide: Guide) -> Search[float]:
    [scores] = yield [Query(guide.prompt, guide.codec.encode(guide.text(len(guide.steps))))]
    return -sum(scores.logprobs)


def _ours(exam: Exam, engine: Engine) -> Outcome:
    searches = []
    for seed, guide in enumerate(_guides(exam)):
        stages = Walker(guide, 0, exam.max_tokens, None).curriculum(_ROLLOUTS, 1, seed)
        both: list[Search[Any]] = [_nats(guide), stages]
        searches.append(together(both))
    found = [result for result, _ in drive(engine, searches)]
    solved = [[stage["solved"]["rate"] for stage in stages] for _, stages in found]
    return _outcome([nats for nats, _ in found], solved)


def _theirs(exam: Exam, backend: Backend) -> Outcome:
    guides = _guides(exam)
    texts = [[guide.text(given) for given in range(len(guide.steps) + 1)] for guide in guides]
    nats, rollouts = decoding.probe(backend, exam.chats, texts, exam.max_tokens, _ROLLOUTS)
    solved = [
        [
            fmean(exam.solves(number, begun + backend.decode(ids)) for ids in replies)
            for begun, replies in zip(texts[number], stages, strict=True)
        ]
        for number, stages in enumerate(rollouts)
    ]
    return _outcome(nats, solved)


def _agree(rollouts: int, ours: Outcome, theirs: Outcome) -> bool:
    one, other = ours.found, theirs.found
    same_i_eff = math.isclose(one.i_eff, other.i_eff, rel_tol=0.02 if ON_GPU else 0, abs_tol=1e-3)
    return same_i_eff and within_error(rollouts, one.solved, other.solved)


def probe(inputs: Inputs) -> Iterator[Case]:
    if model := inputs.checkpoint("cot", "se-cot"):
        exam = inputs.exam(model, inputs.size(4, 32))
        sides = our_side(exam, _ours), peer_sides(exam, _theirs)
        agree = partial(_agree, _ROLLOUTS * exam.size)
        yield Case("all stages", exam.size, 4, *sides, agree, exam.facts | {"rollouts": _ROLLOUTS})
