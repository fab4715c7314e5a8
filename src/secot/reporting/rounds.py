"""A run of self-training: the frontier round by round, and who taught which sizes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from secot.files import stable_hash
from secot.records.evaluation import Sample
from secot.records.origin import Ranges
from secot.records.rate import percent
from secot.records.rounds import Round, Rounds
from secot.reporting.blocks import Block, Chart, Part, Section
from secot.reporting.charts import Point, curves, frontier
from secot.reporting.comparison import counted, listed
from secot.reporting.results import Method, Result, is_correct
from secot.reporting.tables import Cell, Estimate, Table, estimate

_HALF = 0.5
_GROUPS = ("taught", "self-taught", "never seen")
_GROUPS_NOTE = (
    "Taught sizes were trained on before any self-training, and self-taught ones only in it. A "
    "problem is never seen if it is larger, on some axis, than all that the model was trained on."
)


@dataclass
class SelfTraining:
    folder: Path
    label: str | None
    rounds: Rounds

    def has_model_of(self, result: Result) -> bool:
        """Under this run's name."""
        hashes = [value for each in self.rounds.history for value in each.model_hashes]
        is_alike = (result.label, result.summary.origin.task) == (
            self.label,
            self.rounds.origin.task,
        )
        return is_alike and result.summary.procedure.model_hash in hashes

    def is_chosen(self, result: Result) -> bool:
        return result.summary.procedure.model_hash in self.rounds.best.model_hashes


def run_of(result: Result, runs: Sequence[SelfTraining]) -> SelfTraining | None:
    """Seeds can share their start. It is then the run whose link was followed, or whose seed."""
    procedure = result.summary.procedure
    link_folder = Path(procedure.model or "").parent.name

    def closeness(run: SelfTraining) -> tuple[bool, bool]:
        return link_folder == run.folder.resolve().name, procedure.seed == run.rounds.seed

    return max((run for run in runs if run.has_model_of(result)), key=closeness, default=None)


def _how_answered(result: Result) -> str:
    procedure = result.summary.procedure
    facts = [procedure.metric]
    if procedure.budget:
        facts.append(f"{procedure.budget.asked:,} tokens")
    if decoding := procedure.decoding:
        facts += [f"temperature {decoding.temperature}", f"{decoding.shots} shots"]
        facts += [f"{key} {value}" for key, value in decoding.search.items()]
    return ", ".join([*facts, f"seed {procedure.seed}"])


def _identity(result: Result) -> tuple[object, ...]:
    """The best model answers the first test twice: as a round, and as the best."""
    summary = result.summary
    options = stable_hash(summary.origin.task_options)
    return summary.origin.round, summary.problems_hash, options, _how_answered(result)


def to_compare(results: Sequence[Result], runs: Sequence[SelfTraining]) -> list[Result]:
    """Of self-training, only the model that validation chose stands beside the other methods."""
    kept: dict[object, Result] = {}
    for place, result in enumerate(results):
        if (run := run_of(result, runs)) is None:
            kept[place] = result
        elif run.is_chosen(result):
            result.self_training = run.rounds
            kept[run.folder, _identity(result)] = result
    return list(kept.values())


def rounds_section(
    name: str, run: SelfTraining, tests: Sequence[tuple[str, Result]], has_other_seeds: bool
) -> Section:
    """`tests` are all evaluations of the run's models, each with a name for its problems."""
    rounds = run.rounds
    title = ["self-training", run.label, f"seed {rounds.seed}" if has_other_seeds else None]
    blocks: list[Block] = [_chart(rounds), *_tests(run, tests), _rounds_table(rounds)]
    lead = (
        "In each round, the model answered new problems, and was trained on those of its answers "
        "that the checker accepted. Validation problems decided where it sampled, when it stopped "
        "and which round is the best. Test problems decided nothing."
    )
    caution = "The best round was chosen on the validation scores, so quote the test scores."
    return Section(
        name,
        ", ".join(filter(None, title)),
        lead,
        [Part("Round by round", blocks, [_mistakes(rounds)], "First mistakes on validation")],
        [*_findings(rounds), *_gains(run, tests)],
        [caution],
    )


def _frontier(each: Round) -> int | None:
    """The largest size up to which every size is solved at least half the time."""
    reached = None
    for measured in each.validation:
        if (measured.success.rate or 0) < _HALF:
            break
        reached = measured.size
    return reached


def _largest(ranges: Ranges | None) -> float | None:
    return max(high for _, high in ranges.values()) if ranges else None


def _findings(rounds: Rounds) -> Iterator[str]:
    first, best = rounds.history[0], rounds.best
    ran = counted(len(rounds.history) - 1, "round")
    yield (
        f"Self-training stopped after {ran}, as {rounds.stopped}."
        if rounds.stopped
        else f"Self-training has had {ran} so far."
    )
    if first.number:
        yield f"The start had had {counted(first.number, 'round')} already, and the count goes on."
    if best is first:
        yield f"No round beat the start, whose validation score is {percent(first.score)}%."
        return
    yield (
        f"The best is round {best.number}, with a validation score of {percent(best.score)}% "
        f"against the start's {percent(first.score)}%."
    )
    if rounds.axes and _frontier(first) and _frontier(best):
        yield (
            f"It solves at least half the problems of every size up to {_frontier(best)}, and the "
            f"start up to {_frontier(first)}."
        )


def _gains(run: SelfTraining, tests: Sequence[tuple[str, Result]]) -> Iterator[str]:
    """The best model against the start, on each test that both have answered alike."""
    start, best = run.rounds.history[0].number, run.rounds.best.number
    by_test: dict[tuple[str, str], dict[int, Method]] = defaultdict(dict)
    for problems, result in tests:
        by_test[problems, _how_answered(result)][result.summary.origin.round] = Method("", [result])
    for (problems, _), by_round in by_test.items():
        if start == best or not {start, best} <= by_round.keys():
            continue
        if gain := by_round[best].minus(by_round[start], "mix"):
            verdict = "a gain" if gain.low > 0 else "a loss" if gain.high < 0 else "no clear change"
            points = Estimate(*gain, unit="points")
            yield f"On the test problems ({problems}), that is {verdict}: {points} points."


def _chart(rounds: Rounds) -> Chart:
    history = rounds.history
    if len(rounds.sizes) == 1:
        rates = {each.number: each.validation[0].success for each in history}
        points = [Point(number, r.rate or 0, r.low, r.high) for number, r in rates.items()]
        return Chart("frontier", "Validation success", curves({"success": points}, "round"))
    success = {r.number: {m.size: m.success.rate or 0 for m in r.validation} for r in history}
    trained = {r.number: size for r in history if (size := _largest(r.training_range))}
    taught = _largest(rounds.origin.range_before_self_training)
    figure = frontier(success, rounds.sizes, taught, trained)
    axes = f"the larger of {listed(rounds.axes)}" if len(rounds.axes) > 1 else rounds.axes[0]
    note = (
        f"A problem's size is {axes}. Right of the solid line, sizes were never seen. Grey ones "
        "were not measured, since smaller ones were already out of reach."
    )
    return Chart("frontier", "The frontier: validation success by round and size", figure, note)


def _rounds_table(rounds: Rounds) -> Table:
    def row(each: Round) -> list[Cell]:
        sampled = each.sampling
        sizes = f"{sampled.sizes[0]} to {sampled.sizes[-1]}" if sampled else None
        by_size: list[Cell] = [_largest(each.training_range), _frontier(each), sizes]
        counts = [sampled.problems, sampled.samples, sampled.accepted] if sampled else [None] * 3
        return [each.number, Estimate(each.score), *(by_size if rounds.axes else []), *counts]

    by_size = ["trained to size", "half solved to size", "sizes sampled"] if rounds.axes else []
    columns = ["round", "validation score", *by_size, "problems", "samples", "problems accepted"]
    note = (
        "The score is the mean success over all sizes. A round's samples are those that its model "
        "wrote, and that the next one learned from."
    )
    return Table("rounds", "The rounds", columns, list(map(row, rounds.history)), note)


def _mistakes(rounds: Rounds) -> Table:
    kinds = dict.fromkeys(kind for each in reversed(rounds.history) for kind in each.mistakes)
    rows: list[list[Cell]] = [[k, *(r.mistakes.get(k, 0) for r in rounds.history)] for k in kinds]
    columns = ["kind", *(f"round {each.number}" for each in rounds.history)]
    note = "Of the failures on the sizes that were measured, which differ from round to round."
    return Table("mistakes", "First mistakes", columns, rows, note)


def _group(sample: Sample, taught: Ranges | None, trained: Ranges | None) -> str:
    def is_within(ranges: Ranges | None) -> bool:
        limits = (ranges or {}).items()
        return bool(limits) and all(sample.features[axis] <= high for axis, (_, high) in limits)

    return _GROUPS[0] if is_within(taught) else _GROUPS[1] if is_within(trained) else _GROUPS[2]


def _tests(run: SelfTraining, tests: Sequence[tuple[str, Result]]) -> Iterator[Table]:
    taught = run.rounds.origin.range_before_self_training
    groups = _GROUPS if run.rounds.axes else ()
    hardest = tests[0][1].summary.sizes.hardest if tests and groups else None
    rows: dict[object, list[Cell]] = {}
    for problems, result in tests:
        method, origin = Method("", [result]), result.summary.origin
        of_sample = [_group(sample, taught, origin.training_range) for sample in method.samples]
        mix = method.places["mix"]
        places = [mix, *([p for p in mix if of_sample[p] == group] for group in groups)]
        if hardest:
            places.append(method.places["hardest"])
        rates = [estimate(method.rate(is_correct, each)) for each in places]
        number = f"{origin.round} (best)" if run.is_chosen(result) else str(origin.round)
        ways = {_how_answered(other) for name, other in tests if name == problems}
        test = problems if len(ways) == 1 else f"{problems}; {_how_answered(result)}"
        rows[_identity(result)] = [test, number, *rates]
    if rows:
        columns = ["test", "round", "mix", *groups, *([hardest.split] if hardest else [])]
        note = _GROUPS_NOTE if groups else ""
        yield Table("tests", "Success on test problems", columns, list(rows.values()), note)
