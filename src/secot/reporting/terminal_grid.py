"""A task's picture in characters, with what the search made of each cell.

2  .  #  G
1  *  *  *
0  S  O  +
   0  1  2
"""

from rich.text import Text

from secot.errors import printable
from secot.tasks.base import Picture
from secot.tasks.gridworld.world import cell_of
from secot.traces.audit import Mistake
from secot.traces.replay import Replay

WRONG = "bold white on red"
_DUE = "bold black on yellow"
_SYMBOLS = {
    "start": ("S", "bold green", "start"),
    "goal": ("G", "bold green", "goal"),
    "wall": ("#", "", "wall"),
    "pit": ("O", "yellow", "pit"),
    "path": ("*", "bold cyan", "answer"),
    "explored": ("+", "blue", "expanded"),
    "frontier": ("?", "magenta", "waiting"),
    "dead": ("x", "red", "open, but marked dead"),
    "open": (".", "dim", ""),
}
_ROOMY = 3
"""Columns to a cell, at which brackets fit around its symbol."""


def draw_grid(
    picture: Picture, search: Replay, searches: bool, mistake: Mistake | None, width: int
) -> Text:
    """`searches` is False for a chain or a direct answer, whose cells are no search's."""
    kinds = _kinds(picture, search, searches)
    across, down = _axes(picture)
    margin = max(map(len, down))
    pitch = min(max((width - margin - 1) // len(picture.rows[0]), 1), _ROOMY)
    marks = _marks(mistake, pitch)
    text, legend = Text(), dict[str, Text]()
    for kind, (symbol, style, meaning) in _SYMBOLS.items():
        if meaning and kind in kinds.values():
            legend[kind] = Text.assemble((symbol, style), " ", (meaning, "dim"))
    for label, row in zip(down, picture.rows, strict=True):
        text.append(f"{label:>{margin}} ", "dim")
        for state, _ in row:
            symbol, style, _ = _SYMBOLS[kinds[state]]
            if state in marks:
                form, style, meaning = marks[state]
                legend[meaning] = Text.assemble((form.format(" "), style), " ", (meaning, "dim"))
                text.append(form.format(symbol).ljust(pitch), style)
            else:
                text.append(symbol.center(pitch) if pitch == _ROOMY else symbol.ljust(pitch), style)
        text.append("\n")
    ruler = _ruler(across, pitch) or f"{picture.rows[-1][0][0]} to {picture.rows[0][-1][0]}"
    text.append(f"{'':{margin}} {printable(ruler)}\n", "dim")
    return text + _wrapped(list(legend.values()), width)


def _kinds(picture: Picture, search: Replay, searches: bool) -> dict[str, str]:
    """What the task puts on a cell comes before what the search made of it."""
    visited: dict[str, str] = {}
    end = search.after()
    if searches:
        visited |= dict.fromkeys(end.dead_ends, "dead") | dict.fromkeys(end.frontier, "frontier")
    visited |= dict.fromkeys(end.explored, "explored")
    cells = (cell for row in picture.rows for cell in row)
    return {state: visited.get(state, kind) if kind == "open" else kind for state, kind in cells}


def _marks(mistake: Mistake | None, pitch: int) -> dict[str | None, tuple[str, str, str]]:
    """For the cells of a mistake: how each is written, its style and its meaning."""
    if mistake is None:
        return {}
    due, wrong = ("({})", "[{}]") if pitch == _ROOMY else ("@", "!")
    return {mistake.due: (due, _DUE, "was due"), mistake.state: (wrong, WRONG, "first mistake")}


def _axes(picture: Picture) -> tuple[list[str], list[str]]:
    """Labels for columns and rows. They are blank unless the states are coordinates."""
    across = [cell_of(state) for state, _ in picture.rows[0]]
    down = [cell_of(row[0][0]) for row in picture.rows]
    return [str(c[0]) if c else "" for c in across], [str(c[1]) if c else "" for c in down]


def _ruler(labels: list[str], pitch: int) -> str:
    """A label begins under its cell. Where labels would touch, only some are written."""
    longest = max(map(len, labels))
    every = next((n for n in (1, 5, 10) if n * pitch > longest), 20)
    line = "".join(label.ljust(every * pitch) for label in labels[::every]).rstrip()
    return " " * (pitch == _ROOMY and bool(line)) + line


def _wrapped(entries: list[Text], width: int) -> Text:
    lines = [Text()]
    for entry in entries:
        if lines[-1] and len(lines[-1]) + len(entry) + 2 > width:
            lines.append(Text())
        lines[-1] += Text("  " if lines[-1] else "") + entry
    return Text("\n").join(lines)
