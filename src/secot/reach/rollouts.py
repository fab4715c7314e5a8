"""Measured reach: how often rollouts visit the guided endpoint, from each curriculum stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from secot.decoding.driver import Search, together
from secot.engines.base import Request
from secot.evaluation.room import solver_draft
from secot.evaluation.statistics import rate
from secot.files import Row, stable_hash
from secot.models.codec import Ids
from secot.reach.boundaries import guidance_ids, tokens_covering
from secot.reach.guidance import Guide, Visit
from secot.reach.splitting import split


def draft_for(guide: Guide) -> Ids:
    """The whole trace that the guidance is the start of."""
    return solver_draft(guide.codec, guide.task, guide.problem, guide.trace_format)


@dataclass(frozen=True)
class Walker:
    guide: Guide
    radius: float
    max_tokens: int
    """For a whole reply, the guidance included."""
    horizon: int | None
    """Steps that a rollout may take after its guidance, for a visit to count."""
    draft: bool = True

    @cached_property
    def _draft(self) -> Ids:
        return draft_for(self.guide) if self.draft else ()

    def _begun(self, given: int) -> Ids:
        return guidance_ids(self.guide, self.guide.steps[:given])

    def _request(self, begun: Ids, temperature: float, seed: int) -> Request:
        budget, stop = self.max_tokens - len(begun), self.guide.codec.stop_ids
        return Request(self.guide.prompt, begun, budget, stop, temperature, seed, self._draft)

    def _first(self, ids: Ids, level: int, given: int = 0) -> Visit | None:
        for visit in self.guide.visits(self.guide.codec.decode(ids)):
            in_time = self.horizon is None or visit.step - given <= self.horizon
            if in_time and self.guide.level(visit.state, self.radius) >= level:
                return visit
        return None

    def curriculum(self, rollouts: int, temperature: float, seed: int) -> Search[list[Row]]:
        """Every stage, from no guidance to all of it.

        A rollout that happened to write the next stage's guidance, token for token, is a fair
        sample of that stage as well. So each stage samples only what it cannot inherit.
        """
        stages: list[Row] = []
        wholes: list[Ids] = []
        every = range(len(self.guide.steps) + 1)
        for given in every:
            begun = self._begun(given)
            kept = [ids[len(begun) :] for ids in wholes if ids[: len(begun)] == begun]
            if given and len(kept) < rollouts / 4:  # Waiting for each stage no longer pays.
                rest = [self.stage(later, rollouts, temperature, seed) for later in every[given:]]
                return stages + (yield from together(rest))
            replies = kept + (yield self._requests(given, rollouts - len(kept), temperature, seed))
            stages.append(self._judged(given, temperature, replies))
            wholes = [begun + ids for ids in replies]
        return stages

    def stage(self, given: int, rollouts: int, temperature: float, seed: int) -> Search[Row]:
        replies = yield self._requests(given, rollouts, temperature, seed)
        return self._judged(given, temperature, replies)

    def _requests(self, given: int, count: int, temperature: float, seed: int) -> list[Request]:
        begun = self._begun(given)
        seeds = (stable_hash(seed, given, temperature, n) for n in range(count))
        return [self._request(begun, temperature, seed) for seed in seeds]

    def _judged(self, given: int, temperature: float, replies: Sequence[Ids]) -> Row:
        guide, begun, rollouts = self.guide, self._begun(given), len(replies)
        text = guide.codec.decode(begun)
        judged = {
            ids: (self._first(begun + ids, len(guide.steps), given), guide.solves(text, ids))
            for ids in set(replies)
        }
        hits = [visit for ids in replies if (visit := judged[ids][0])]
        return {
            "guidance_steps": given,
            "temperature": temperature,
            "hit": rate(len(hits), rollouts).dump(),
            "solved": rate(sum(judged[ids][1] for ids in replies), rollouts).dump(),
            "cut_off": sum(not ids or ids[-1] not in guide.codec.stop_ids for ids in replies),
            "hit_steps": sorted(max(visit.step - given, 0) for visit in hits),
        }

    def rare(self, effort: int, repeats: int, temperature: float, seed: int) -> Search[Row]:
        """The unguided hit probability by splitting, with one level for each guided state."""

        def advance(points: Sequence[Ids], level: int, seed: int) -> Search[list[Ids]]:
            arrived = {point for point in set(points) if self._first(point, level)}
            behind = [point for point in points if point not in arrived]
            seeds = (stable_hash(seed, n) for n in range(len(behind)))
            replies = yield [
                self._request(point, temperature, s) for point, s in zip(behind, seeds, strict=True)
            ]
            reached = [point for point in points if point in arrived]
            for point, reply in zip(behind, replies, strict=True):
                ids = point + reply
                if visit := self._first(ids, level):
                    reached.append(tokens_covering(self.guide.codec, ids, visit.end))
            return reached

        nothing: Ids = ()
        return split(nothing, advance, len(self.guide.steps), effort, repeats, seed)
