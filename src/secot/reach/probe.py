"""`secot probe`: how far each problem's solution lies out of a model's reach.

I_eff is the surprisal of the solution's first steps under the unguided prompt. The probe sets it
beside what it is meant to predict: how often rollouts arrive where those steps lead, from each
stage of guidance. The paper works on a synthetic MDP; here the policy is a language model.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, PositiveFloat

from secot.decoding.driver import Search, drive, together
from secot.decoding.resumable import resumably
from secot.engines.base import Engine
from secot.engines.opening import open_engine
from secot.errors import UserError
from secot.evaluation.samples import Item
from secot.evaluation.setup import Setup, SetupSettings
from secot.evaluation.statistics import rate_over
from secot.evaluation.summary import sizes_of
from secot.files import Row, stable_hash, write_rows
from secot.reach.boundaries import guidance_ids
from secot.reach.fit import I_EFF, fit
from secot.reach.guidance import Guide
from secot.reach.plan import PLAN, plan_row
from secot.reach.rollouts import Walker
from secot.reach.surprisal import policy_gap, surprisal
from secot.records.probe import (
    PROBED,
    AtTemperature,
    Estimate,
    Guidance,
    Means,
    ProbedProblem,
    ProbeSummary,
    Stage,
    Surprisal,
)
from secot.records.rate import Rate
from secot.records.runs import open_run


class ProbeSettings(SetupSettings):
    """Measure I_eff and reach, and write a plan for GRPO. By default on training problems."""

    count: int | None = Field(default=100, ge=1)
    """At most this many problems from the file and from each split."""
    max_guidance_steps: int | None = Field(default=None, ge=1)
    """Leave out those of them with longer guidance. A problem's cost grows with its square."""
    rollouts: int = Field(default=32, ge=1, le=100_000)
    """Per problem and curriculum stage."""
    temperature: float = Field(default=1, ge=0.01, le=100)
    temperatures: list[PositiveFloat] = Field(default=[])
    """Other temperatures for I_eff and unguided rollouts."""
    radius: float = Field(default=0, ge=0)
    """A state this close to the guided endpoint is a hit."""
    horizon: int | None = Field(default=None, ge=1)
    """Steps in which a hit must come. The report sweeps all shorter horizons."""
    max_new_tokens: int = Field(default=2048, ge=1)
    """The budget of one reply, its guidance included."""
    threshold: float = Field(default=0.05, gt=0, lt=1)
    """A success rate above this is in reach."""
    rare_effort: int = Field(default=16, ge=0)
    """Rollouts per level and repeat, to estimate a hit rate that sampling found to be 0."""
    rare_repeats: int = Field(default=4, ge=2)
    spectral_gap: bool = True
    """Measure it where the task allows. It scores every move in every state of a problem."""
    draft: bool = True
    """Speed sampling up with the solver's trace. The text stays the model's own."""
    chunk: int = Field(default=16, ge=1)
    """Problems between saves."""

    free_on_resume = SetupSettings.free_on_resume | {"chunk", "draft"}

    def unused(self) -> dict[str, str]:
        return super().unused() | (
            {} if self.rare_effort else {"rare_repeats": "with rare_effort 0"}
        )


def _guide(setup: Setup, item: Item) -> Guide:
    return Guide(setup.task, item.problem, setup.trace_format, setup.codec, setup.examples)


def _short_enough(setup: Setup, most_steps: int | None) -> list[Item]:
    if most_steps is None:
        return setup.items
    items = [item for item in setup.items if len(_guide(setup, item).steps) <= most_steps]
    if not items:
        raise UserError(f"max_guidance_steps: every problem's guidance is longer than {most_steps}")
    return items


def probe_problem(settings: ProbeSettings, setup: Setup, item: Item) -> Search[ProbedProblem]:
    task, temperature, guide = setup.task, settings.temperature, _guide(setup, item)
    walker = Walker(
        guide, settings.radius, settings.max_new_tokens, settings.horizon, settings.draft
    )
    seed, count = stable_hash(settings.seed, item.id, guide.prompt), len(guide.steps)
    if (needed := len(guidance_ids(guide, guide.steps))) >= settings.max_new_tokens:
        raise UserError(f"the guidance of {item.id} has {needed:,} tokens; raise max_new_tokens")
    others = settings.temperatures
    parts: list[Search[Any]] = [
        surprisal(guide, temperature),
        together([policy_gap(guide, temperature)] if settings.spectral_gap else []),
        walker.curriculum(settings.rollouts, temperature, seed),
        together([walker.stage(0, settings.rollouts, other, seed) for other in others]),
        together([surprisal(guide, other) for other in others]),
    ]
    measured, gaps, found, sweep, sweep_nats = yield from together(parts)
    stages = [Stage.of(stage) for stage in found]
    rare = None
    if settings.rare_effort and not stages[0].hit.correct:
        effort = settings.rare_effort, settings.rare_repeats
        rare = Estimate.of((yield from walker.rare(*effort, temperature, seed)))
    states = [guide.tree.root, *(branch.state for branch in guide.tree.path[:count])]
    distances = [task.state_distance(state, states[-1]) for state in states]
    return ProbedProblem(
        id=item.id,
        split=item.split,
        problem=task.dump(item.problem),
        plan=_guidance(stages, settings.threshold),
        steps=count,
        surprisal=Surprisal.of(measured),
        distances=[None if math.isinf(distance) else distance for distance in distances],
        spectral_gap=gaps[0] if gaps else None,
        stages=stages,
        sweep=[Stage.of(s).but(i_eff=n["i_eff"]) for s, n in zip(sweep, sweep_nats, strict=True)],
        rare=rare,
    )


def _guidance(stages: Sequence[Stage], threshold: float) -> Guidance:
    in_reach = (stages[0].solved.rate or 0) > threshold
    useful = next((stage.guidance_steps for stage in stages[1:] if stage.solved.correct), None)
    viable = all((stage.hit.rate or 0) > threshold for stage in stages)
    return Guidance.of(plan_row(in_reach, 0 if in_reach else useful, viable))


def _means(probed: Sequence[ProbedProblem]) -> Means:
    def of_known(values: Iterable[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    return Means(
        i_eff=fmean(p.surprisal.i_eff for p in probed),
        i_eff_per_token=fmean(p.surprisal.i_eff_per_token for p in probed),
        i_eff_legal=of_known(p.surprisal.i_eff_legal for p in probed),
        i_eff_wrong=fmean(p.surprisal.i_eff_wrong for p in probed),
        spectral_gap=of_known(p.spectral_gap for p in probed),
    )


def _summarise(
    probed: Sequence[ProbedProblem], settings: ProbeSettings, setup: Setup, engine: str
) -> ProbeSummary:
    problems = [stable_hash(p.problem) for p in probed]

    def over_problems(shares: Iterable[float | None]) -> Rate:
        """Problems, not rollouts, are the independent draws."""
        return rate_over([[share or 0 for share in shares]], problems)

    every_stage = [stage for p in probed for stage in p.stages]
    sweeps = [[p.stages[0].but(i_eff=p.surprisal.i_eff), *p.sweep] for p in probed]
    return ProbeSummary(
        name=settings.name or (setup.checkpoint.method if setup.checkpoint else settings.model),
        origin=setup.origin,
        sizes=sizes_of(setup.task),
        guidance_format=setup.trace_format,
        engine=engine,
        rollouts=settings.rollouts,
        radius=settings.radius,
        max_new_tokens=settings.max_new_tokens,
        threshold=settings.threshold,
        count=len(probed),
        means=_means(probed),
        hit=over_problems(p.stages[0].hit.rate for p in probed),
        solved=over_problems(p.stages[0].solved.rate for p in probed),
        cut_off_share=fmean(stage.cut_off for stage in every_stage) / settings.rollouts,
        in_reach=over_problems(p.plan.in_reach for p in probed),
        viable=over_problems(p.plan.viable for p in probed),
        temperatures=[
            AtTemperature(
                temperature=column[0].temperature,
                i_eff=fmean(stage.i_eff or 0 for stage in column),
                hit=over_problems(stage.hit.rate for stage in column),
            )
            for column in zip(*sweeps, strict=True)
        ],
        fit=fit(probed, settings.threshold),
    )


def probe(settings: ProbeSettings) -> Row:
    """Write `probe.jsonl`, `plan.jsonl` and `summary.json`, and return the summary."""
    setup = Setup.of(settings, ["train"], untrained_shots=2)
    if (trace := setup.trace_format.trace) not in ("cot", "se-cot"):
        raise UserError(f"the probe follows steps in one reply, and {trace} has none")
    chosen = _short_enough(setup, settings.max_guidance_steps)
    with open_run(settings.out, "probe", settings, setup.inputs) as run:
        if run.finished:
            return ProbeSummary.read(run.folder).dump()

        def work(engine: Engine, items: Sequence[Item]) -> list[Row]:
            searches = [probe_problem(settings, setup, item) for item in items]
            return [found.dump() for found, _ in drive(engine, searches)]

        journal = run.folder / ".journal.jsonl"
        with open_engine(settings.model, settings) as engine:
            saving = journal, settings.chunk, settings.save_minutes
            rows = resumably(engine, chosen, work, *saving, "probe")
        probed = [ProbedProblem.of(row) for row in rows]
        plan = [
            {"id": p.id, "split": p.split, "problem": p.problem, **p.plan.dump()} for p in probed
        ]
        summary = _summarise(probed, settings, setup, engine.name)
        write_rows(run.folder / PROBED, rows)
        write_rows(run.folder / PLAN, plan)
        summary.write(run.folder)
        run.temporary.append(journal)
        return summary.dump()


def print_probe(stored: Row) -> None:
    summary = ProbeSummary.of(stored)
    print(f"{summary.count} problems, {summary.rollouts} rollouts per stage")
    for key, value in summary.means:
        if value is not None:
            print(f"  mean {key:18}{value:.4g}")
    rates = summary.hit, summary.solved, summary.in_reach, summary.viable
    for label, share in zip(("hit", "solved", "in reach", "viable"), rates, strict=True):
        print(f"  {label:23}{share}")
    for name, predictor in summary.fit.predictors.items() if summary.fit else ():
        low, high = predictor.over_i_eff
        excess = "" if name == I_EFF else f"; minus I_eff's, {low:+.4f} to {high:+.4f}"
        print(f"  held-out log loss {predictor.held_out_loss:.4f} from {name}{excess}")
