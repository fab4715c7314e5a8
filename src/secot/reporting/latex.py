"""Tables that fit the page of LaTeX's `article` class, and need no package.

Cells wrap where a table would be too wide. If that is not enough, its columns are dealt out to
several tabulars, each with the first column again. A long table is likewise cut between rows.
"""

import math
import re
from collections.abc import Iterator, Sequence

# Widths are counted in digits of \small type. `article` has 345 pt, and a digit is 4.6 pt.
_LINE, _GAP = 76, 1.75
"""The line counts one gap more, since a tabular has none at its edges."""
_LONGEST_WORD = 16
_LINES_ON_A_PAGE = 40

_ESCAPES = {character: "\\" + character for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "\N{NO-BREAK SPACE}": "~",
}
_INTERVAL = re.compile(r"\([-0-9.,e]+ to [-0-9.,e]+\)")

Rows = Sequence[Sequence[str]]


def latex_table(rows: Rows, numeric: Sequence[bool], comments: Sequence[str]) -> str:
    """`rows` begins with the heading. Numeric columns are set flush right."""
    rows = [[_INTERVAL.sub(_unbroken, cell) for cell in row] for row in rows]
    lines = [f"% {comment}" for comment in comments if comment]
    lines.append(r"{\small\setlength{\tabcolsep}{4pt}")
    tabulars = []
    for places in _column_groups(rows):
        heading, *body = part = [[row[place] for place in places] for row in rows]
        widths = _widths(part)
        for page in _pages(body, widths):
            tabulars.append(_tabular([heading, *page], widths, [numeric[p] for p in places]))
    return "\n".join([*lines, "\n\\par\\medskip\n".join(tabulars), r"\par}", ""])


def _unbroken(interval: re.Match[str]) -> str:
    return interval[0].replace(" ", "\N{NO-BREAK SPACE}")


def _width(text: str) -> float:
    def of(character: str) -> float:
        if character in " \N{NO-BREAK SPACE}.,:;()'-/ijlfrt":
            return 0.75
        if character.isdigit():
            return 1
        return 1.1 if character.islower() and character not in "mw" else 1.7

    return sum(map(of, text))


def _pieces(word: str) -> list[str]:
    """The parts of a word that no line break can divide."""
    return [word[at : at + _LONGEST_WORD] for at in range(0, len(word), _LONGEST_WORD)]


def _least(rows: Rows, place: int) -> float:
    """The narrowest that a column can be and still read well."""
    cells = [row[place] for row in rows]
    pieces = (piece for cell in cells for word in cell.split(" ") for piece in _pieces(word))
    return max(max(map(_width, pieces), default=1), min(max(map(_width, cells)) / 4, 20))


def _column_groups(rows: Rows) -> list[list[int]]:
    groups = [[0]]
    for place in range(1, len(rows[0])):
        needed = sum(_least(rows, each) + _GAP for each in (*groups[-1], place))
        if needed > _LINE and len(groups[-1]) > 1:
            groups.append([0])
        groups[-1].append(place)
    return groups


def _widths(rows: Rows) -> list[float]:
    """Each column has its least width, and a share of the spare room up to its longest cell."""
    least = [_least(rows, place) for place in range(len(rows[0]))]
    wanted = [max(*map(_width, column), 1) for column in zip(*rows, strict=True)]
    spare, lacking = _LINE - _GAP * len(least) - sum(least), sum(wanted) - sum(least)
    share = min(1, max(spare, 0) / lacking) if lacking > 0 else 1
    return [low + share * (high - low) for low, high in zip(least, wanted, strict=True)]


def _pages(body: Rows, widths: Sequence[float]) -> Iterator[Rows]:
    page: list[Sequence[str]] = []
    lines = 0
    for row in body:
        height = max(math.ceil(_width(c) / w) for c, w in zip(row, widths, strict=True))
        height += height > 1  # Wrapped lines are seldom full.
        if page and lines + height > _LINES_ON_A_PAGE:
            yield page
            page, lines = [], 0
        page.append(row)
        lines += height
    yield page


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in text)


def _cell(text: str, width: float, is_number: bool) -> str:
    if _width(text) <= width + 1e-6:
        return _escaped(text)
    words = (r"\allowbreak{}".join(map(_escaped, _pieces(word))) for word in text.split(" "))
    side = r"\raggedleft" if is_number else r"\raggedright"
    return rf"\parbox[t]{{{width / 2:.1f}em}}{{{side} {' '.join(words)}\strut}}"


def _tabular(rows: Rows, widths: Sequence[float], numeric: Sequence[bool]) -> str:
    heading, *body = (" & ".join(map(_cell, row, widths, numeric)) + r" \\" for row in rows)
    sides = "".join("r" if is_number else "l" for is_number in numeric)
    opening = rf"\noindent\begin{{tabular}}{{@{{}}{sides}@{{}}}}"
    return "\n".join([opening, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"])
