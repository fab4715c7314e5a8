"""`secot probe`: how far each problem's solution lies out of a model's reach."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import Field, PositiveFloat

from secot.decoding.driver import Search, drive, together
from secot.decoding.resumable import resumably
from secot.engines.base import Engine
from secot.engines.opening import open_engine
from secot.errors import UserError
from secot.evaluation.samples import Item, describe_task, percent
from secot.evaluation.setup import Setup, SetupSettings
from secot.evaluation.statistics import rate
from secot.files import Row, read_json, stable_hash, write_json, write_rows
from secot.reach.fit import fit
from secot.reach.guidance import Guide
from secot.reach.plan import PLAN, plan_row
from secot.reach.rollouts import Walker
from secot.reach.surprisal import policy_gap, surprisal
from secot.records.runs import FORMAT_VERSION, open_run, staged


class ProbeSettings(SetupSettings):
    """Measure I_eff and reach, and write a plan for GRPO. By default on training problems."""

    count: int | None = Field(default=100, ge=1)
    """At most this many problems from the file and from each split."""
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
    chunk: int = Field(default=16, ge=1)
    """Problems between saves."""

    free_on_resume = SetupSettings.free_on_resume | {"chunk"}


def probe_problem(settings: ProbeSettings, setup: Setup, item: Item) -> Search[Row]:
    task, temperature = setup.task, settings.temperature
    guide = Guide(task, item.problem, setup.trace_format, setup.codec, setup.examples)
    walker = Walker(guide, settings.radius, settings.max_new_tokens, settings.horizon)
    seed, count = stable_hash(settings.seed, item.id, guide.prompt), len(guide.steps)
    if (needed := len(guide.codec.encode(guide.text(count)))) >= settings.max_new_tokens:
        raise UserError(f"the guidance of {item.id} has {needed:,} tokens; raise max_new_tokens")
    others = settings.temperatures
    parts: list[Search[Any]] = [
        surprisal(guide, temperature),
        policy_gap(guide, temperature),
        walker.curriculum(settings.rollouts, temperature, seed),
        together([walker.stage(0, settings.rollouts, other, seed) for other in others]),
        together([surprisal(guide, other) for other in others]),
    ]
    measured, gap, stages, sweep, sweep_nats = yield from together(parts)
    rare = None
    if settings.rare_effort and not stages[0]["hit"]["correct"]:
        rare = yield from walker.rare(
            settings.rare_effort, settings.rare_repeats, temperature, seed
        )
    states = [guide.tree.root, *(branch.state for branch in guide.tree.path[:count])]
    distances = [task.state_distance(state, states[-1]) for state in states]
    in_reach = stages[0]["solved"]["rate"] > settings.threshold
    useful = next((s["guidance_steps"] for s in stages[1:] if s["solved"]["correct"]), None)
    viable = all(stage["hit"]["rate"] > settings.threshold for stage in stages)
    return {
        "id": item.id,
        "split": item.split,
        "problem": task.dump(item.problem),
        "plan": plan_row(in_reach, 0 if in_reach else useful, viable),
        "steps": count,
        **measured,
        "distances": [None if math.isinf(distance) else distance for distance in distances],
        "spectral_gap": gap,
        "stages": stages,
        "sweep": [s | {"i_eff": n["i_eff"]} for s, n in zip(sweep, sweep_nats, strict=True)],
        "rare": rare,
    }


def _over_problems(stages: Sequence[Row], key: str) -> Row:
    """Problems, not rollouts, are the independent draws."""
    return rate(sum(stage[key]["rate"] for stage in stages), len(stages))


def _summary(rows: Sequence[Row], settings: ProbeSettings) -> Row:
    def mean(key: str) -> float | None:
        values = [row[key] for row in rows if row[key] is not None]
        return fmean(values) if values else None

    keys = ("i_eff", "i_eff_per_token", "i_eff_legal", "i_eff_wrong", "spectral_gap")
    unguided = [row["stages"][0] for row in rows]
    every = [stage for row in rows for stage in row["stages"]]
    sweeps = [[{**row["stages"][0], "i_eff": row["i_eff"]}, *row["sweep"]] for row in rows]
    return {
        "count": len(rows),
        "means": {key: mean(key) for key in keys},
        "hit": _over_problems(unguided, "hit"),
        "solved": _over_problems(unguided, "solved"),
        "cut_off_share": sum(stage["cut_off"] for stage in every) / len(every) / settings.rollouts,
        "in_reach": rate(sum(row["plan"]["in_reach"] for row in rows), len(rows)),
        "viable": rate(sum(row["plan"]["viable"] for row in rows), len(rows)),
        "temperatures": [
            {
                "temperature": column[0]["temperature"],
                "i_eff": fmean(stage["i_eff"] for stage in column),
                "hit": _over_problems(column, "hit"),
            }
            for column in zip(*sweeps, strict=True)
        ],
        "fit": fit(rows, settings.threshold),
    }


def probe(settings: ProbeSettings) -> Row:
    """Write `probe.jsonl`, `plan.jsonl` and `summary.json`, and return the summary."""
    settings = staged(settings, "probe")
    setup = Setup.of(settings, ["train"], untrained_shots=2)
    if setup.trace_format.trace not in ("cot", "se-cot"):
        raise UserError(
            f"the probe follows steps in one reply, and {setup.trace_format.trace} has none"
        )
    with open_run(settings.out, "probe", settings, setup.inputs) as run:
        if run.finished:
            return dict(read_json(settings.out / "summary.json"))

        def work(engine: Engine, items: Sequence[Item]) -> list[Row]:
            searches = [probe_problem(settings, setup, item) for item in items]
            return [row for row, _ in drive(engine, searches)]

        journal = settings.out / ".journal.jsonl"
        with open_engine(settings.model, settings) as engine:
            rows = resumably(
                engine, setup.items, work, journal, settings.chunk, settings.save_minutes, "probe"
            )
        summary = {
            "format_version": FORMAT_VERSION,
            "name": settings.name or setup.record.get("method") or settings.model,
            **describe_task(setup.task_name, setup.task),
            "format": setup.trace_format.model_dump(),
            "engine": engine.name,
            **settings.model_dump(include={"rollouts", "radius", "max_new_tokens", "threshold"}),
            **_summary(rows, settings),
        }
        plan = ({key: row[key] for key in ("id", "split", "problem")} | row["plan"] for row in rows)
        write_rows(settings.out / "probe.jsonl", rows)
        write_rows(settings.out / PLAN, plan)
        write_json(settings.out / "summary.json", summary)
        run.scratch.append(journal)
        return summary


def print_probe(summary: Row) -> None:
    print(f"{summary['count']} problems, {summary['rollouts']} rollouts per stage")
    for key, value in summary["means"].items():
        if value is not None:
            print(f"  mean {key:18}{value:.4g}")
    for key in ("hit", "solved", "in_reach", "viable"):
        print(f"  {key.replace('_', ' '):23}{percent(summary[key])}")
    for name, result in (summary["fit"] or {"predictors": {}})["predictors"].items():
        print(f"  held-out log loss {result['held_out_loss']:.4f} from {name}")
