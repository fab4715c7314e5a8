"""A search as a tree in characters, for a task that has no picture.

One way runs down the left edge, so that depth costs no width: the way to the goal, or else to the
first mistake. The other branches hang beside it.

    * 4 9 10 13
    |- 4 + 9 = 13 -> 10 13 13  (12 below)
    |- [31 more branches; --full shows all]
    * 10 - 4 = 6 -> 6 9 13
"""

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from secot.errors import printable
from secot.reporting.terminal_grid import WRONG
from secot.tasks.base import StateStyle
from secot.traces.audit import Mistake
from secot.traces.replay import Replay

_SMALL_TREE = 30
"""A tree of this many nodes is drawn whole. A larger one keeps to the limits below."""
_BRANCHES, _WAY_ENDS, _LABEL_CHARS = 2, 6, 200
_DEEPEST_INDENT = 20
_FATES = {"dead": "  (dead end)", "seen": "  (seen before)", "goal": "  (goal)", "live": ""}


def draw_tree(search: Replay, style: StateStyle, mistake: Mistake | None, full: bool) -> Text:
    """Empty for a reply that has no steps."""
    if len(search.nodes) < 2:
        return Text()
    return Text("\n").join(
        _Tree(search, style, search.node_of(mistake) if mistake else None, full).lines()
    )


class _Tree:
    def __init__(self, search: Replay, style: StateStyle, wrong: int | None, full: bool) -> None:
        self.nodes, self.style, self.wrong, self.full = search.nodes, style, wrong, full
        self.whole = full or len(self.nodes) <= _SMALL_TREE
        self.children: dict[int | None, list[int]] = defaultdict(list)
        for place, node in enumerate(self.nodes):
            self.children[node.parent].append(place)
        self.below = [0] * len(self.nodes)
        for place, node in reversed(list(enumerate(self.nodes))):
            if node.parent is not None:
                self.below[node.parent] += 1 + self.below[place]
        goal = next((p for p, node in enumerate(self.nodes) if node.fate == "goal"), None)
        self.way = search.way_to(
            next(p for p in (goal, wrong, len(self.nodes) - 1) if p is not None)
        )
        self.to_mistake = search.way_to(wrong)
        self.needed = {*self.way, *self.to_mistake}
        """The nodes that shortening keeps."""

    def lines(self) -> Iterator[Text]:
        on_way = set(self.way)
        fork = next((place for place in reversed(self.to_mistake) if place in on_way), None)
        middle = [] if self.whole else self.way[_WAY_ENDS:-_WAY_ENDS]
        hidden, skipped = set(middle) - {fork} if len(middle) > 1 else set(), 0
        # A state that was expanded and never listed is a root of its own.
        yield from self._branches([p for p in self.children[None] if p not in on_way])
        for place in self.way:
            if place in hidden:
                skipped += 1
                continue
            if skipped:
                yield Text(f": [{skipped:,} more steps; --full shows all]", "dim")
            skipped = 0
            yield Text.assemble(("* ", "bold cyan"), self._label(place))
            yield from self._branches([p for p in self.children[place] if p not in on_way])

    def _branches(self, places: list[int]) -> Iterator[Text]:
        """Depth first, with a stack: a trace can be deeper than Python's calls may go."""
        stack: list[tuple[int, int | Text]] = [(0, item) for item in self._kept(places)[::-1]]
        while stack:
            depth, item = stack.pop()
            indent = ("|  " * min(depth, _DEEPEST_INDENT) + "|- ", "dim")
            if isinstance(item, Text):
                yield Text.assemble(indent, item)
            elif self.whole or item in self.needed:
                yield Text.assemble(indent, self._label(item))
                stack += [(depth + 1, each) for each in self._kept(self.children[item])[::-1]]
            else:
                below = f"  ({self.below[item]:,} below)" if self.below[item] else ""
                yield Text.assemble(indent, self._label(item), (below, "dim"))

    def _kept(self, places: list[int]) -> list[int | Text]:
        if self.whole or len(places) <= _BRANCHES + 1:
            return list(places)
        kept = [p for n, p in enumerate(places) if n < _BRANCHES or p in self.needed]
        return [
            *kept,
            Text(f"[{len(places) - len(kept):,} more branches; --full shows all]", "dim"),
        ]

    def _label(self, place: int) -> Text:
        node = self.nodes[place]
        has_state = self.style in ("shown", "hidden") and node.state != node.action
        words = " -> ".join(filter(None, [node.action, node.state if has_state else ""]))
        words = " ".join((words or node.state or "the problem").split())
        if len(words) > _LABEL_CHARS and not self.full:
            words = f"{words[:_LABEL_CHARS]} [{len(words) - _LABEL_CHARS:,} characters more]"
        label = Text.assemble(printable(words), (_FATES[node.fate], "dim"))
        if place == self.wrong:
            label += Text.assemble("  ", ("<<< first mistake", WRONG))
        return label
