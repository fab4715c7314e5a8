"""What a page is made of. Each block's `kind` names the macro of `page.html` that draws it."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from secot.reporting.charts import style
from secot.reporting.tables import Table


@dataclass
class Chart:
    name: str
    title: str
    figure: Any
    note: str = ""
    kind = "chart"

    def files(self) -> dict[str, bytes]:
        return {"png": self._saved("png", dpi=200), "pdf": self._saved("pdf", CreationDate=None)}

    def svg(self) -> str:
        """To stand inside the page, whose theme then colours it. Matplotlib escapes its text."""
        document = self._saved("svg", Date=None, Creator=None, Format=None, Type=None).decode()
        return document[document.index("<svg") :]

    def _saved(self, suffix: str, dpi: int = 72, **metadata: None) -> bytes:
        file = io.BytesIO()
        with style():
            self.figure.savefig(file, format=suffix, dpi=dpi, metadata=metadata)
        self.figure.set_layout_engine("none")  # The layout is settled, and slow to redo.
        return file.getvalue()


@dataclass
class Scores:
    """The main table. The page draws its rates as bars, and offers the chart as a download."""

    table: Table
    chart: Chart
    models: Sequence[str]
    """A line about each row's model, to stand beside its scores."""
    kind = "scores"


class Note(NamedTuple):
    term: str
    text: str


@dataclass
class Notes:
    title: str
    notes: Sequence[Note]
    kind = "notes"


class Example(NamedTuple):
    method: str
    description: str
    excerpt: str
    outcome: str


@dataclass
class Examples:
    title: str
    problem: str
    grid: object
    """JSON, for `pictures.js`. None if the task has no picture."""
    examples: Sequence[Example]
    note: str
    kind = "examples"


@dataclass
class Code:
    title: str
    text: str
    note: str = ""
    file_name: str = ""
    """If given, the page offers the text as a download."""
    kind = "code"


@dataclass
class Viewer:
    data: object
    """JSON, for `viewer.js`."""
    note: str
    kind = "viewer"


class Shaded(NamedTuple):
    id: str
    i_eff: float
    tokens: Sequence[tuple[str, float]]


@dataclass
class Shading:
    """Texts whose tokens are shaded by their surprisal."""

    title: str
    texts: Sequence[Shaded]
    note: str
    kind = "shading"


Block = Table | Chart | Scores | Notes | Examples | Code | Viewer | Shading


@dataclass
class Part:
    title: str
    blocks: Sequence[Block]
    folded: Sequence[Block] = ()
    """What most readers can do without."""
    folded_title: str = "More"


@dataclass
class Section:
    name: str
    title: str
    lead: str
    parts: Sequence[Part]
    findings: Sequence[str] = ()
    cautions: Sequence[str] = ()
    """What a reader must know before quoting the findings."""
    advice: Sequence[Note] = ()

    @property
    def exports(self) -> list[Table | Chart]:
        """The blocks that are also files, in the order of the page."""
        found: list[Table | Chart] = []
        for block in (block for part in self.parts for block in (*part.blocks, *part.folded)):
            if isinstance(block, Scores):
                found += [block.table, block.chart]
            elif isinstance(block, Table | Chart):
                found.append(block)
        return found
