"""The options of a trace. Table 5 of the paper is `direction` crossed with the other three."""

from typing import Any, Literal

from pydantic import Field

from secot.errors import UserError
from secot.settings import Settings
from secot.tasks.base import Direction, Task

LIVE, DEAD, STEP_END, TERMINAL = MARKERS = ("[SEP1]", "[SEP2]", "[SEP3]", "[SEP4]")
THINK, END_THINK = "<think>\n", "\n</think>\n"
BACKTRACK = "Backtrack"

Trace = Literal["direct", "cot", "se-cot", "se-cot-tree"]


class TraceFormat(Settings):
    trace: Trace = "se-cot"
    """direct, cot, se-cot, or se-cot-tree for tree mode."""
    direction: Direction | None = None
    """forward or backward. By default Gridworld is searched backward, and CoT runs forward."""
    marked: bool | None = None
    """Flag dead ends with [SEP2]. By default only tree mode does."""
    backtrack: bool | None = None
    """Retrace the path after the search. By default only Gridworld SE-CoT does."""
    search_width: int | None = Field(default=None, ge=1)
    """Keep at most this many branches per state and states per depth. Game of 24 keeps 5."""

    depth_first: bool = False
    """One expansion to a step, newest state first. It suits problems with only one solution."""

    @property
    def searches(self) -> bool:
        return self.trace in ("se-cot", "se-cot-tree")

    @property
    def tree_mode(self) -> bool:
        return self.trace == "se-cot-tree"

    @property
    def search_direction(self) -> Direction:
        return self.direction or "forward"

    def resolve(self, task: Task[Any]) -> "TraceFormat":
        """These options alone, with the task's defaults filled in."""
        if self.direction and self.direction not in task.directions:
            raise UserError(f"direction: this task cannot be searched {self.direction}")
        for key, possible in (
            ("marked", self.searches),
            ("search_width", self.searches),
            (
                "depth_first",
                self.trace == "se-cot" and not (self.search_width or task.search_width),
            ),
            ("backtrack", self.trace in ("cot", "se-cot")),
        ):
            if getattr(self, key) and not possible:
                raise UserError(f"{key} has no meaning for {self.trace} traces; leave it out")
        if self.tree_mode and self.marked is False:
            raise UserError("marked: tree mode always marks dead ends; leave it out")
        if self.trace == "direct" and self.direction == "backward":
            raise UserError("direction has no meaning for direct traces; leave it out")
        backtracks = task.backtracks and self.trace == "se-cot"
        return TraceFormat(
            trace=self.trace,
            direction=self.direction or (task.directions[0] if self.searches else "forward"),
            marked=self.tree_mode or bool(self.marked),
            backtrack=backtracks if self.backtrack is None else self.backtrack,
            search_width=self.search_width or (task.search_width if self.searches else None),
            depth_first=self.depth_first,
        )

    def label(self, task: Task[Any]) -> str:
        """A method's name: the trace, and whatever differs from its defaults."""
        default = TraceFormat(trace=self.trace).resolve(task)
        words = {
            "direction": self.direction,
            "marked": "marked",
            "depth_first": "depth first",
            "backtrack": "backtrack" if self.backtrack else "no backtrack",
            "search_width": f"width {self.search_width}",
        }
        changed = [
            str(w) for key, w in words.items() if getattr(self, key) != getattr(default, key)
        ]
        return " ".join([self.trace, *changed])
