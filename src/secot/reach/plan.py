"""A plan: for each problem, whether it is in reach and, if not, the guidance that brings it in.

`secot probe` writes one from its rollouts. `find_guidance` makes one as POPE does (Qu et al. 2026).
"""

from collections.abc import Sequence
from random import Random

from secot.decoding.driver import Search
from secot.engines.base import Request
from secot.files import Row, stable_hash
from secot.reach.boundaries import begun_ids
from secot.reach.guidance import Guide, Place
from secot.reach.rollouts import draft_for

PLAN = "plan.jsonl"


def plan_row(in_reach: bool, steps: int | None, viable: bool | None = None) -> Row:
    """`steps` is the shortest guidance that gave a success. Each stage drops its last step."""
    return {
        "in_reach": in_reach,
        "guidance_steps": steps,
        "curriculum": [] if steps is None else list(range(steps, -1, -1)),
        "viable": viable,
    }


def find_guidance(
    guide: Guide, place: Place, request: Request, hard_rollouts: int, rollouts: int
) -> Search[Row]:
    """Hard means that every unguided rollout fails. `request` gives the budget and the seed."""
    request = request._replace(draft=draft_for(guide))

    def succeeds(count: int, attempts: Sequence[int]) -> Search[bool]:
        prompt, begun = guide.start(count, place)
        alike = request._replace(prompt=prompt, prefill=begun_ids(guide.codec, begun))
        seeds = (stable_hash(request.seed, count, attempt) for attempt in attempts)
        replies = yield [alike._replace(seed=seed) for seed in seeds]
        return any(guide.solves(begun, ids) for ids in replies)

    # One success settles it, so a few rollouts go first.
    for attempts in (range(hard_rollouts)[:rollouts], range(hard_rollouts)[rollouts:]):
        if (yield from succeeds(0, attempts)):
            return plan_row(True, 0)
    total = len(guide.steps)
    for count in sorted({max(1, round(total * share)) for share in (0.125, 0.25, 0.5, 0.75, 1)}):
        if (yield from succeeds(count, range(rollouts))):
            return plan_row(False, count)
    return plan_row(False, fallback_steps(total, request.seed), viable=False)


def fallback_steps(total: int, seed: int) -> int:
    """Where no prefix helps, POPE takes a random one shorter than a quarter."""
    return Random(seed).randint(1, max(1, (total - 1) // 4))
