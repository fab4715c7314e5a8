"""How SFT cuts a micro-batch into passes through the model. Any cut has the same gradient."""

from collections.abc import Sequence
from typing import NamedTuple

from secot.models.packing import Family, common_opening


class Plan(NamedTuple):
    tokens: int | None = None
    """The most in a pass, unless a single row has more."""
    rows: int | None = None
    """The most in a pass."""
    lean: bool = False
    """Whether passes take `models/lean.py`. The next two hold only then."""
    recompute: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        blocks = "compiled" if self.compiled else "not compiled"
        activations = "recomputed" if self.recompute else "kept"
        return f"up to {self.tokens:,} tokens a pass; blocks {blocks}; activations {activations}"


def tokens_of(row: Family) -> int:
    return len(row.prompt) - 1 + sum(len(branch.ids) for branch in row.branches)


def targets_of(row: Family) -> int:
    return sum(len(branch.ids) - branch.given for branch in row.branches)


def opening_to_share(rows: Sequence[Family], least_saving: float) -> int:
    """The tokens that open every prompt, if computing them once saves this share of all tokens."""
    opening = common_opening(rows)
    saved = opening * (len(rows) - 1)
    return opening if saved > least_saving * sum(map(tokens_of, rows)) else 0


def cut(rows: Sequence[Family], plan: Plan, opening: int = 0) -> list[list[Family]]:
    """Longest first, each row goes to the first pass with room. The fullest pass comes last."""
    sizes = [tokens_of(row) - opening for row in rows]
    most_tokens, most_rows = plan.tokens or opening + sum(sizes), plan.rows or len(rows)
    passes: list[list[int]] = []

    def tokens(numbers: list[int]) -> int:
        return opening + sum(sizes[number] for number in numbers)

    for number in sorted(range(len(rows)), key=lambda number: -sizes[number]):
        for taken in passes:
            if len(taken) < most_rows and tokens([*taken, number]) <= most_tokens:
                taken.append(number)
                break
        else:
            passes.append([number])
    return [[rows[number] for number in sorted(taken)] for taken in sorted(passes, key=tokens)]
