"""Sections as `report.html`, with `figures/` and `tables/` beside it.

The page holds a copy of each of those files, so its downloads work when it is sent alone.
"""

import base64
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from secot.errors import printable
from secot.files import atomic
from secot.reporting.blocks import Section
from secot.reporting.charts import COLOURS
from secot.reporting.tables import Estimate, Flag, Table

_FORMATS = {
    "csv": ("CSV", "text/csv"),
    "md": ("Markdown", "text/markdown"),
    "tex": ("LaTeX", "application/x-tex"),
    "png": ("PNG", "image/png"),
    "pdf": ("PDF", "application/pdf"),
}


class _Download(NamedTuple):
    label: str
    file_name: str
    address: str


def _address(content: bytes | str, media_type: str = "application/octet-stream") -> str:
    encoded = printable(content).encode() if isinstance(content, str) else content
    return f"data:{media_type};base64,{base64.b64encode(encoded).decode()}"


def _write_exports(folder: Path, sections: Sequence[Section]) -> dict[int, list[_Download]]:
    """The downloads of each block, by its `id`."""
    downloads = defaultdict(list)
    for section in sections:
        for block in section.exports:
            shelf = folder / ("tables" if isinstance(block, Table) else "figures")
            shelf.mkdir(exist_ok=True)
            stem = re.sub(r"\W+", "-", f"{section.name} {block.name}")
            for suffix, content in block.files().items():
                (label, media_type), name = _FORMATS[suffix], f"{stem}.{suffix}"
                (shelf / name).write_bytes(content)
                downloads[id(block)].append(_Download(label, name, _address(content, media_type)))
    return downloads


def write_page(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    downloads = _write_exports(folder, sections)
    environment = Environment(
        loader=PackageLoader("secot.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["colours"] = COLOURS
    environment.filters["address"] = _address
    environment.filters["downloads"] = lambda block: downloads[id(block)]
    environment.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
    environment.tests["flag"] = lambda cell: isinstance(cell, Flag)
    with atomic(folder / "report.html") as file:
        file.write(environment.get_template("page.html").render(title=title, sections=sections))
    return folder / "report.html"
