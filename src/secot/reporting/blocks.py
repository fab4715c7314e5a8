"""What a page is made of, and how each part is also written as a file of its own."""

import base64
import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from secot.errors import printable
from secot.files import Row, atomic

_LATEX = {c: "\\" + c for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}


@dataclass
class Table:
    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    kind = "table"

    @property
    def cells(self) -> list[list[str]]:
        return [[_cell(value) for value in row] for row in (self.columns, *self.rows)]

    def write(self, stem: Path) -> None:
        header, *body = self.cells
        with atomic(stem.with_suffix(".csv")) as file:
            csv.writer(file).writerows(map(_inert, row) for row in (header, *body))
        with atomic(stem.with_suffix(".md")) as file:
            rule = ["---"] * len(header)
            escaped = [[re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", c) for c in r] for r in self.cells]
            file.writelines(f"| {' | '.join(r)} |\n" for r in (escaped[0], rule, *escaped[1:]))
        with atomic(stem.with_suffix(".tex")) as file:
            top, *rest = (" & ".join(map(_latex, row)) + r" \\" for row in (header, *body))
            opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
            lines = [opening, r"\hline", top, r"\hline", *rest, r"\hline", r"\end{tabular}"]
            file.write("\n".join(lines) + "\n")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "-" if value is None else printable(" ".join(str(value).split()))


def _inert(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula."""
    is_number = re.fullmatch(r"[-+]?[0-9.,]*(e[-+][0-9]+)?", cell)
    return "'" + cell if cell.startswith(("=", "+", "-", "@")) and not is_number else cell


def _latex(cell: str) -> str:
    return "".join(_LATEX.get(character, character) for character in cell)


@dataclass
class Chart:
    name: str
    title: str
    figure: Any
    note: str = ""
    png: str = ""
    width: int = 0
    kind = "chart"

    def write(self, stem: Path) -> None:
        self.figure.savefig(stem.with_suffix(".png"), dpi=130)
        self.figure.set_layout_engine("none")  # The layout is settled, and slow to redo.
        self.figure.savefig(stem.with_suffix(".pdf"), metadata={"CreationDate": None})
        self.png = base64.b64encode(stem.with_suffix(".png").read_bytes()).decode()
        self.width = round(self.figure.get_figwidth() * 100)
        self.figure = None


@dataclass
class Cards:
    title: str
    kind: str
    """`failures` or `surprisal`: the part of the template that draws each card."""
    cards: Sequence[Row]
    note: str = ""


Block = Table | Chart | Cards


@dataclass
class Section:
    name: str
    title: str
    lead: str
    blocks: Sequence[Block]
    findings: Sequence[str] = field(default_factory=list)


def write_page(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """`report.html`, which needs no other file, with `figures/` and `tables/` beside it."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    from secot.reporting.charts import style

    for section in sections:
        for block in section.blocks:
            if not isinstance(block, Cards):
                shelf = folder / ("tables" if isinstance(block, Table) else "figures")
                shelf.mkdir(exist_ok=True)
                with style():
                    block.write(shelf / re.sub(r"\W+", "-", f"{section.name} {block.name}"))
    environment = Environment(
        loader=PackageLoader("secot.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    with atomic(folder / "report.html") as file:
        file.write(environment.get_template("page.html").render(title=title, sections=sections))
    return folder / "report.html"
