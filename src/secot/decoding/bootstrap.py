"""Algorithm 2 of the SES paper: a model proposes the branches beside each gold step.

Branches are ordered by the rewards of RAP (Hao et al. 2023). RAP's answer confidence resamples a
sub-question's answer; a step here holds its own answer, so we take the share of samples that mean
the same. The gold branch is kept whatever its reward, and by default it is written where its reward
puts it, since a gold branch that always came first would let a model ignore the search.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from secot.decoding.driver import Search, drive, together
from secot.decoding.stepper import Chain, Stepper
from secot.engines.base import Engine
from secot.engines.settings import EngineSettings
from secot.files import Row, stable_hash
from secot.models.codec import Codec, Ids
from secot.search.breadth_first import mark_pruned
from secot.search.tree import Branch, Expansion, SearchTree, Space
from secot.tasks.base import Message, Task
from secot.traces.format import TraceFormat

_QUESTION = "Is the last step useful for solving the problem? Reply with Yes or No."


class BootstrapSettings(EngineSettings):
    proposer: str | None = None
    """A model that proposes the branches beside the gold step (Algorithm 2)."""
    branches: int = Field(default=4, ge=2)
    """Branches per state, the gold one included."""
    beam: int = Field(default=2, ge=1)
    """States expanded at each depth, the gold one included."""
    temperature: float = Field(default=0.8, gt=0)
    step_tokens: int = Field(default=96, ge=1)
    """A proposal that is not finished after this many tokens is counted as malformed."""
    order: Literal["reward", "gold-first"] = "reward"


class Bootstrapper:
    def __init__(
        self,
        engine: Engine,
        codec: Codec,
        task: Task[Any],
        trace_format: TraceFormat,
        settings: BootstrapSettings,
        examples: Sequence[Message],
        seed: int,
    ) -> None:
        self.engine, self.task, self.trace_format, self.settings = (
            engine,
            task,
            trace_format,
            settings,
        )
        self.stepper = Stepper(
            codec, task, trace_format, settings.temperature, settings.step_tokens
        )
        self.examples, self.seed = examples, seed
        self.tally: Counter[str] = Counter()
        self.gold_places: Counter[int] = Counter()

    def trees(self, problems: Sequence[Any]) -> list[SearchTree]:
        return [tree for tree, _ in drive(self.engine, [self.search(p) for p in problems])]

    def search(self, problem: Any) -> Search[SearchTree]:
        messages = self.task.prompt(problem)
        prompt = self.stepper.codec.prompt_ids([*self.examples, *messages])
        seed = stable_hash(self.seed, messages)
        space = self.task.space(problem, self.trace_format.search_direction)
        gold: Chain = tuple(self.task.gold(problem, self.trace_format.search_direction))
        root = space.root if space else ""
        frontier: list[Chain] = [()]
        steps = []
        for depth in range(1, len(gold) + 1):
            target = gold[:depth]
            proposed = yield from together(
                [self._propose(prompt, space, path, target, seed) for path in frontier]
            )
            rewards = yield from self._rewards(messages, prompt, proposed)
            found = [self._ranked({p: rewards[p] for p in paths}, target) for paths in proposed]
            step = [
                Expansion(path[-1].state if path else root, [child[-1] for child in children])
                for path, children in zip(frontier, found, strict=True)
            ]
            written = [child for children in found for child in children]
            self.tally.update(steps=1, branches=len(rewards))
            self.gold_places[written.index(target) + 1] += 1
            kept = {target[-1].state: target}
            for path in self._ranked(rewards, target):
                if path[-1].status == "live" and len(kept) < self.settings.beam:
                    kept.setdefault(path[-1].state, path)
            # Rewards choose the states, but a trace names no parents, so their order must stay.
            frontier = [path for path in written if path in kept.values()]
            steps.append(mark_pruned(step, list(kept) if depth < len(gold) else []))
        return SearchTree(root, steps, gold)

    def _propose(
        self, prompt: Ids, space: Space | None, path: Chain, target: Chain, seed: int
    ) -> Search[dict[Chain, float]]:
        """The children of one state, each with the share of samples that mean the same."""
        meaning, on_gold = self.task.meaning, path == target[:-1]
        samples = self.settings.branches - on_gold
        proposed, counts = yield from self.stepper.propose(prompt, path, samples, seed)
        children = {meaning(b.action): self._settle(b, space, path) for b in proposed}
        if on_gold:
            children[meaning(target[-1].action)] = target[-1]
        self.tally.update(
            proposals=samples,
            malformed=samples - counts.total(),
            duplicates=counts.total() + on_gold - len(children),
        )
        if on_gold:
            counts[meaning(target[-1].action)] += 1
        return {
            (*path, branch): counts[key] / self.settings.branches
            for key, branch in children.items()
        }

    def _rewards(
        self, messages: Sequence[Message], prompt: Ids, proposed: Sequence[dict[Chain, float]]
    ) -> Search[dict[Chain, float]]:
        """Of all the branches of a step. A lone branch has no rival, so the model is not asked."""
        shares = {path: share for children in proposed for path, share in children.items()}
        paths = list(shares)
        if len(paths) == 1:
            return {paths[0]: 0.0}
        judged = self.stepper.judge(messages, paths, _QUESTION, ("Yes", "No"))
        if self.task.branch_ranking == "confidence":
            useful = yield from judged
            rewards = [math.sqrt(u[0] * shares[p]) for u, p in zip(useful, paths, strict=True)]
        else:
            both: list[Search[Any]] = [judged, self.stepper.likelihoods(prompt, paths)]
            useful, steps = yield from together(both)
            rewards = [s + math.log(u[0] + 1e-300) for u, s in zip(useful, steps, strict=True)]
        return dict(zip(paths, rewards, strict=True))

    def _settle(self, branch: Branch, space: Space | None, path: Chain) -> Branch:
        """A proposal as the rules see it. Only the gold path may end the search."""
        if space is not None:
            moves = space.moves(path[-1].state if path else space.root)
            meaning = self.task.meaning(branch.action)
            legal = (move for move in moves if self.task.meaning(move.action) == meaning)
            branch = next(legal, branch._replace(status="dead"))
        elif self.task.step_mistake(branch.action).failure:
            branch = branch._replace(status="dead")
        return branch._replace(status="pruned") if branch.status == "goal" else branch

    def _ranked(self, rewards: dict[Chain, float], target: Chain) -> list[Chain]:
        gold_first = self.settings.order == "gold-first"
        # Rounding keeps the order the same when batches, and so the last digits, differ.
        return sorted(
            rewards,
            key=lambda p: (gold_first and p != target, -round(rewards[p], 3), stable_hash(p)),
        )

    def statistics(self) -> Row:
        steps, proposals = max(self.tally["steps"], 1), max(self.tally["proposals"], 1)
        places = sorted(self.gold_places.items())
        return {
            "proposer": self.settings.proposer,
            "proposals": self.tally["proposals"],
            "branches_per_step": round(self.tally["branches"] / steps, 3),
            "duplicate_share": round(self.tally["duplicates"] / proposals, 3),
            "malformed_share": round(self.tally["malformed"] / proposals, 3),
            "gold_position": {str(place): round(count / steps, 3) for place, count in places},
        }
