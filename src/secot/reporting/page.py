"""`secot report`: one page, with its figures and tables, from saved records alone."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from secot.errors import UserError, printable
from secot.files import Row, file_hash, write_json
from secot.records.base import read_versioned
from secot.records.evaluation import Summary
from secot.records.migrations import FORMAT_VERSION
from secot.records.origin import resolve
from secot.records.probe import ProbeSummary
from secot.records.run import RunRecord, read_run, run_in
from secot.records.runs import RunSettings, open_run, staged
from secot.reporting.blocks import Section, Table, write_page
from secot.reporting.charts import style
from secot.reporting.comparison import comparison_section
from secot.reporting.reach import reach_section
from secot.reporting.results import Result, comparisons
from secot.tasks import BUILT_IN


class ReportSettings(RunSettings):
    """Write report.html, with figures as PNG and PDF, and tables as CSV, Markdown and LaTeX."""

    inputs: list[Path] = Field(min_length=1)
    """Folders written by eval, score, probe, study or demo, or a folder of such folders."""
    out: Path
    """The folder to write."""
    title: str = "secot report"
    labels: list[str] = Field(default=[])
    """A method's name for each input. Inputs of one name and different seeds are aggregated."""
    failures: int = Field(default=20, ge=0)
    """Failed samples to show per method."""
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


def _results(folder: Path, label: str | None) -> Iterator[Result | _Probed]:
    run = run_in(folder)
    if run and run.command == "study":
        for name, path in run.results:
            yield from _results(folder / path, f"{label} {name}" if label else name)
    elif not run and (inside := sorted(_runs_in(folder))):
        for each in inside:
            yield from _results(each, label)
    elif read_run(folder, "eval", "score", "probe").command == "probe":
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


def _sections(settings: ReportSettings, results: list[Result | _Probed]) -> Iterator[Section]:
    used = Counter[str]()

    def unique(words: str) -> str:
        name = re.sub(r"\W+", "-", words.lower())
        used[name] += 1
        return name if used[name] == 1 else f"{name}-{used[name]}"

    for methods in comparisons([result for result in results if isinstance(result, Result)]):
        origin = methods[0].summary.origin
        may_import = origin.task in BUILT_IN or origin.task in settings.task
        task = resolve([origin], origin.task).task if may_import else None
        yield comparison_section(unique(origin.task), methods, task, settings.failures)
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
    inputs = {f"input {n}": file_hash(r.folder / "summary.json") for n, r in enumerate(results, 1)}
    with open_run(staged(settings, "report").out, "report", settings, inputs) as run:
        if not run.finished:
            with style():
                sections = list(_sections(settings, results))
            write_page(run.folder, settings.title, sections)
            found = [
                {"title": s.title, "findings": s.findings, "table": _first_table(s)}
                for s in sections
            ]
            write_json(
                run.folder / "findings.json",
                {"format_version": FORMAT_VERSION, "sections": found},
            )
    return read_findings(settings.out)


def _first_table(section: Section) -> list[list[str]]:
    return next(block.cells for block in section.blocks if isinstance(block, Table))


def read_findings(folder: Path) -> Row:
    return read_versioned(folder / "findings.json") | {"page": folder / "report.html"}


def print_findings(found: Row) -> None:
    for section in found["sections"]:
        widths = [max(map(len, column)) for column in zip(*section["table"], strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in section["table"]]
        print(printable("\n".join([section["title"], *lines, *section["findings"], ""])))
    print(f"the report is {found['page']}")
