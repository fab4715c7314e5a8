"""Gridworld's decoys, put into a training row and declared on the data card."""

from random import Random

from secot.errors import UserError
from secot.files import Row
from secot.scratch import decoys
from secot.tasks.base import Message, user
from secot.tasks.gridworld import wording
from secot.tasks.gridworld.task import Gridworld, Options
from secot.tasks.gridworld.world import World
from secot.traces.format import TraceFormat
from secot.traces.writer import block_header, write_lines


def with_decoys(
    task: Gridworld, world: World, trace_format: TraceFormat, row: int, seed: int
) -> Row:
    """The columns of training row number `row` that decoys change or add."""
    options, random = task.options, Random(seed)
    if row < options.decoys_from or not declared(options):
        return {}
    crowded = decoys.with_obstacles(
        world, options.decoys, options.lookalikes, options.extent, random
    )
    for_blocks = Random()
    for_blocks.setstate(random.getstate())
    columns: Row = {}
    if any(_counts(options).values()) or options.lookalikes:
        columns["prompt"] = _prompt(task, world, crowded, trace_format, random)
    if options.decoy_blocks:
        columns["decoy_blocks"] = _blocks(task, crowded, trace_format, for_blocks)
    return columns


def _prompt(
    task: Gridworld, world: World, crowded: World, trace_format: TraceFormat, random: Random
) -> list[Message]:
    options, extent = task.options, task.options.extent
    if options.prompt == "full":
        return task.prompt(crowded)
    lines = decoys.lines(world, options.decoy_lines, extent, random)
    starts = decoys.starts(world, options.decoy_starts, extent, random)
    text = wording.compact_prompt(crowded, lines, starts)
    sign = task.space(world, trace_format.search_direction).sign
    if branches := decoys.branches(world, options.decoy_expansions, extent, sign, random):
        text = f"\n{write_lines(task, branches, trace_format)}{text}"
    return user(text)


def _blocks(
    task: Gridworld, crowded: World, trace_format: TraceFormat, random: Random
) -> list[list[str]]:
    """They stand apart from the completion, which stays the search of the problem alone."""
    if not trace_format.tree_mode:
        raise UserError(f"decoy_blocks is for tree mode, and not for {trace_format.trace} traces")
    options, sign = task.options, task.space(crowded, trace_format.search_direction).sign
    expansions = decoys.expansions(crowded, options.decoy_blocks, options.extent, sign, random)
    return [
        [block_header(state), f"\n{write_lines(task, branches, trace_format)}"]
        for state, branches in expansions
    ]


def _counts(options: Options) -> dict[str, int]:
    return {
        "obstacles": options.decoys,
        "lines per axis": options.decoy_lines,
        "starts": options.decoy_starts,
        "expansions": options.decoy_expansions,
    }


def declared(options: Options) -> list[str]:
    sentences = [
        f"training prompts list up to {count} more {kind} as decoys, all outside the grid"
        for kind, count in _counts(options).items()
        if count
    ]
    if options.lookalikes:
        sentences.append(
            f"training prompts list as obstacles {options.lookalikes:.0%} of the cells outside the "
            "grid whose coordinates end in the same digits as an open cell's"
        )
    if options.decoy_blocks:
        sentences.append(
            f"training adds {options.decoy_blocks} blocks that expand cells outside the grid, "
            "where only a listed obstacle or a boundary line of the grid blocks a move"
        )
    return [f"from row {options.decoys_from}, {sentence}" for sentence in sentences]
