"""A table of typed cells, as text for a reader and as numbers for a program."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from secot.errors import printable
from secot.records.rate import Rate, percent
from secot.reporting.latex import latex_table

Tone = Literal["good", "warn", "bad", "plain"]


@dataclass(frozen=True)
class Estimate:
    """A number, perhaps with its 95% interval. Shares and their differences are parts of 1."""

    value: float
    low: float | None = None
    high: float | None = None
    unit: Literal["share", "points", "plain"] = "share"
    count: int | None = None
    note: str = ""

    def _text(self, number: float) -> str:
        return _number(number) if self.unit == "plain" else f"{100 * number:.1f}"

    @property
    def middle(self) -> str:
        sign = "+" if self.unit == "points" and self.value >= 0 else ""
        return f"{percent(self.value)}%" if self.unit == "share" else sign + self._text(self.value)

    @property
    def interval(self) -> str:
        if self.low is None or self.high is None:
            return ""
        return f"{self._text(self.low)} to {self._text(self.high)}"

    def __str__(self) -> str:
        text = f"{self.middle} ({self.interval})" if self.interval else self.middle
        return f"{text}, {self.note}" if self.note else text


@dataclass(frozen=True)
class Flag:
    """The outcome of a check, which the page colours."""

    text: str
    tone: Tone = "plain"

    def __str__(self) -> str:
        return self.text


Cell = str | int | float | Estimate | Flag | None


def estimate(rate: Rate, note: str = "") -> Estimate | None:
    if rate.rate is None:
        return None
    return Estimate(rate.rate, rate.low, rate.high, count=rate.count, note=note)


@dataclass
class Table:
    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    missing: str = "-"
    """What a reader sees for None. In CSV the cell is empty."""
    hints: Sequence[str] = ()
    """A few words under each column's name."""
    kind = "table"

    def text(self, cell: Cell) -> str:
        if isinstance(cell, int | float):
            return _number(cell)
        return self.missing if cell is None else _one_line(str(cell))

    @property
    def cells(self) -> list[list[str]]:
        """The heading and the rows, as a reader sees them."""
        hints = self.hints or [""] * len(self.columns)
        pairs = zip(self.columns, hints, strict=True)
        heading = [f"{name} ({hint})" if hint else name for name, hint in pairs]
        return [[self.text(cell) for cell in row] for row in (heading, *self.rows)]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds numbers."""
        return [
            any(isinstance(row[place], int | float | Estimate) for row in self.rows)
            for place in range(len(self.columns))
        ]

    def files(self) -> dict[str, bytes]:
        title, note = _one_line(self.title), _one_line(self.note)
        latex = latex_table(self.cells, self.numeric, [title, note])
        texts = {"csv": self._csv(), "md": self._markdown(title, note), "tex": latex}
        return {suffix: text.encode() for suffix, text in texts.items()}

    def _csv(self) -> str:
        """An estimate becomes several columns: its value, its bounds, its count and its note."""
        columns: list[list[Cell]] = []
        for place, name in enumerate(self.columns):
            cells = [row[place] for row in self.rows]
            estimates = [cell if isinstance(cell, Estimate) else None for cell in cells]
            columns.append([name, *(c.value if isinstance(c, Estimate) else c for c in cells)])
            parts: dict[str, list[Cell]] = {
                "low": [each and each.low for each in estimates],
                "high": [each and each.high for each in estimates],
                "n": [each and each.count for each in estimates],
                "note": [each.note if each and each.note else None for each in estimates],
            }
            for part, values in parts.items():
                if any(value is not None for value in values):
                    columns.append([f"{name} {part}", *values])
        file = io.StringIO()
        csv.writer(file).writerows(map(_csv_cell, row) for row in zip(*columns, strict=True))
        return file.getvalue()

    def _markdown(self, title: str, note: str) -> str:
        heading, *rows = [[_markdown_text(cell) for cell in row] for row in self.cells]
        rule = ["---:" if is_number else "---" for is_number in self.numeric]
        table = "\n".join(f"| {' | '.join(row)} |" for row in (heading, rule, *rows))
        parts = [f"**{_markdown_text(title)}**", table, _markdown_text(note)]
        return "\n\n".join(filter(None, parts)) + "\n"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _csv_cell(cell: Cell) -> str:
    if isinstance(cell, int | float):
        return f"{cell:.8g}" if isinstance(cell, float) else str(cell)
    text = "" if cell is None else _one_line(str(cell))
    # A spreadsheet would run a text that starts like a formula.
    return "'" + text if text.startswith(("=", "+", "-", "@")) else text


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)
