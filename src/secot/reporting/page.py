"""`secot report`: one page, with its figures and tables, from saved records alone.

Methods that answered the same problems share a section. It says what was found, whether to believe
it, what the model did, and how to repeat it. Each probe and each run of self-training has a
section of its own.
"""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import Field, model_validator

from secot.errors import UserError, printable
from secot.files import Row, file_hash, write_json
from secot.records.base import read_versioned
from secot.records.evaluation import Summary
from secot.records.folders import skip_mark
from secot.records.migrations import FORMAT_VERSION
from secot.records.origin import Origin, resolve
from secot.records.probe import ProbeSummary
from secot.records.rounds import Rounds
from secot.records.run_record import RunRecord, read_run, run_in
from secot.records.runs import RunSettings, open_run
from secot.reporting import breakdowns, findings, scores, viewer
from secot.reporting.blocks import Part, Section
from secot.reporting.charts import style
from secot.reporting.comparison import Comparison, compare, listed
from secot.reporting.methods import examples
from secot.reporting.reach import reach_section
from secot.reporting.render import write_page
from secot.reporting.repeat import repeat_part
from secot.reporting.results import Result, comparisons
from secot.reporting.rounds import SelfTraining, rounds_section, run_of, to_compare
from secot.reporting.tables import Table
from secot.reporting.trust import advice, trust_part
from secot.tasks import BUILT_IN
from secot.tasks.base import Task


class ReportSettings(RunSettings):
    """Write report.html, with figures as PNG and PDF, and tables as CSV, Markdown and LaTeX."""

    inputs: list[Path] = Field(min_length=1)
    """Folders written by eval, score, probe, round, study or demo, or a folder of evaluations."""
    out: Path
    """The folder to write."""
    title: str = "secot report"
    labels: list[str] = Field(default=[])
    """A method's name for each input. Inputs of one name and different seeds are aggregated."""
    failures: int = Field(default=20, ge=0)
    """Failed samples per method for the viewer, which also has a few solved ones."""
    task: list[str] = Field(default=[])
    """Your own tasks, to import so that their problems can be drawn."""

    positional = "inputs"
    free_on_resume = frozenset({"inputs"})

    @model_validator(mode="after")
    def _one_label_each(self) -> Self:
        if self.labels and len(self.labels) != len(self.inputs):
            raise ValueError(f"labels has {len(self.labels)} names for {len(self.inputs)} inputs")
        return self


class _Probed(NamedTuple):
    folder: Path
    label: str | None
    summary: ProbeSummary


_Input = Result | _Probed | SelfTraining


def _results(folder: Path, label: str | None) -> Iterator[_Input]:
    run = run_in(folder)
    if not run and skip_mark(folder.resolve()).exists():  # A round that was never needed.
        return
    if run and run.command == "study":
        for name, path in run.results:
            yield from _results(folder / path, f"{label} {name}" if label else name)
    elif not run and (inside := sorted(_runs_in(folder))):
        for each in inside:
            yield from _results(each, label)
    elif (command := read_run(folder, "eval", "score", "probe", "round").command) == "round":
        yield SelfTraining(folder, label, Rounds.read(folder))
    elif command == "probe":
        probed = ProbeSummary.read(folder)
        yield _Probed(folder, label or probed.name, probed)
    else:
        summary = Summary.read(folder)
        yield Result(folder, label or summary.procedure.name, summary)


def _runs_in(folder: Path) -> Iterator[Path]:
    """Unfinished ones too, so that a seed that was killed is named and not left out."""
    for record in folder.glob("*/run.json"):
        if RunRecord.read(record.parent).command in ("eval", "score", "probe"):
            yield record.parent


def _comparison_section(name: str, title: str, comparison: Comparison, failures: int) -> Section:
    methods, ranges = comparison.methods, comparison.ranges
    example = viewer.example_row(comparison)
    samples = viewer.full_samples(comparison, [*viewer.chosen_rows(comparison, failures), example])
    by_size = [*breakdowns.by_size(methods, ranges), *breakdowns.by_feature(methods)]
    found = Part(
        "What was found",
        [scores.success(comparison), examples(comparison, samples[example]), *by_size[:2]],
        [
            *scores.differences(comparison),
            *scores.other_scores(comparison),
            *by_size[2:],
            *breakdowns.lengths_and_cost(methods, ranges),
            *scores.published(comparison),
        ],
        "Differences, other scores, lengths and cost",
    )
    kinds = list(breakdowns.failure_kinds(methods))
    did = Part(
        "What the model did", [viewer.viewer(comparison, samples)], kinds, "All failures, counted"
    )
    causes = advice(comparison)
    return Section(
        name,
        title,
        findings.question(comparison),
        [found, trust_part(comparison, causes), did, repeat_part(comparison)],
        list(findings.findings(comparison)),
        list(findings.cautions(comparison)),
        causes,
    )


def _varied_options(result: Result, every: list[Result]) -> list[str]:
    """The task's options that differ between the tests of one model, as in `family loops`."""
    origin, model = result.summary.origin, result.summary.procedure.model
    tests = [
        other.summary.origin.task_options
        for other in every
        if (other.summary.origin.task, other.summary.procedure.model) == (origin.task, model)
    ]
    return [
        f"{key} {value}"
        for key, value in origin.task_options.items()
        if any(options.get(key) != value for options in tests)
    ]


def _sections(settings: ReportSettings, results: list[_Input]) -> Iterator[Section]:
    used, sets = Counter[str](), Counter[str]()

    def unique(words: str) -> str:
        name = re.sub(r"\W+", "-", words.lower())
        used[name] += 1
        return name if used[name] == 1 else f"{name}-{used[name]}"

    def load(origin: Origin) -> Task[Any] | None:
        may_import = origin.task in BUILT_IN or origin.task in settings.task
        return resolve([origin], origin.task).task if may_import else None

    evaluations = [result for result in results if isinstance(result, Result)]
    runs = [result for result in results if isinstance(result, SelfTraining)]
    titles, first_labels = {}, dict[str, str]()
    for methods in comparisons(to_compare(evaluations, runs)):
        task = methods[0].summary.origin.task
        topic = ", ".join([task, *_varied_options(methods[0].results[0], evaluations)])
        labels = listed(sorted({method.label for method in methods}))
        if first_labels.setdefault(topic, labels) != labels:
            topic += f", for {labels}"
        sets[topic] += 1
        title = topic if sets[topic] == 1 else f"{topic}, problem set {sets[topic]}"
        titles[methods[0].summary.problems_hash] = title
        yield _comparison_section(unique(task), title, compare(methods, load), settings.failures)
    for run in runs:
        own = [result for result in evaluations if run_of(result, runs) is run]
        tests = [(titles.get(r.summary.problems_hash, r.folder.name), r) for r in own]
        has_other_seeds = len({other.rounds.seed for other in runs}) > 1
        yield rounds_section(unique("self-training"), run, tests, has_other_seeds)
    for result in results:
        if isinstance(result, _Probed):
            name = unique(f"reach {result.summary.origin.task}")
            yield reach_section(name, result.label or "", result.folder, result.summary)


def report(settings: ReportSettings) -> Row:
    """Write the report, and return its findings with the path of the page."""
    labels: list[str | None] = [*settings.labels] or [None] * len(settings.inputs)
    results = [r for pair in zip(settings.inputs, labels, strict=True) for r in _results(*pair)]
    if not results:
        raise UserError("the inputs hold no evaluation or probe")
    files = (
        r.folder / (Rounds if isinstance(r, SelfTraining) else Summary).file_name for r in results
    )
    inputs = {f"input {number}": file_hash(file) for number, file in enumerate(files, 1)}
    with open_run(settings.out, "report", settings, inputs) as run:
        if not run.finished:
            with style():
                sections = list(_sections(settings, results))
            write_page(run.folder, _title(settings), sections)
            write_json(
                run.folder / "findings.json",
                {"format_version": FORMAT_VERSION, "sections": list(map(_in_brief, sections))},
            )
    return read_findings(settings.out)


def _title(settings: ReportSettings) -> str:
    study = run_in(settings.inputs[0]) if len(settings.inputs) == 1 else None
    is_given = "title" in settings.model_fields_set
    return (
        study.settings["title"]
        if study and study.command == "study" and not is_given
        else settings.title
    )


def _in_brief(section: Section) -> Row:
    return {
        "title": section.title,
        "findings": section.findings,
        "cautions": section.cautions,
        "advice": {note.term: note.text for note in section.advice},
        "table": next(block.cells for block in section.exports if isinstance(block, Table)),
    }


def read_findings(folder: Path) -> Row:
    return read_versioned(folder / "findings.json") | {"page": folder / "report.html"}


def print_findings(found: Row) -> None:
    for section in found["sections"]:
        widths = [max(map(len, column)) for column in zip(*section["table"], strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in section["table"]]
        # Format version 1 has neither cautions nor advice.
        lines += ["", *section["findings"], *(f"- {each}" for each in section.get("cautions", []))]
        lines += [f"{label}: {text}" for label, text in section.get("advice", {}).items()]
        print(printable("\n".join([section["title"], *lines, ""])))
    print(f"the report is {found['page']}")
