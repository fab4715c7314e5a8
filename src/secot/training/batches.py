"""How the examples of one step are cut into micro-batches for any number of processes."""

import math
from typing import NamedTuple

from secot.errors import UserError


class Batches(NamedTuple):
    per_device: int
    """The most rows in one forward pass. In GRPO a row is a rollout."""
    accumulation: int
    rows: int
    """In a step, over all processes."""


def cut_rows(rows: int, most_per_device: int, processes: int) -> Batches:
    """For SFT, whose processes may take unequal shares."""
    if rows < processes:
        raise UserError(
            f"examples_per_step is {rows}, which would leave {processes - rows} of {processes} "
            f"GPUs idle; use at most {rows}, or change the recipe with --examples_per_step "
            f"{processes}"
        )
    share = math.ceil(rows / processes)
    accumulation = math.ceil(share / most_per_device)
    return Batches(math.ceil(share / accumulation), accumulation, rows)


def cut_rollouts(problems: int, group: int, most_per_device: int, processes: int) -> Batches:
    """For GRPO, whose micro-batches TRL needs to be equal."""
    rollouts = problems * group
    if rollouts % processes:
        raise UserError(
            f"examples_per_step is {problems}, and their {rollouts} rollouts do not divide among "
            f"{processes} GPUs; use a number of GPUs that divides them, or change the recipe with "
            f"--examples_per_step {nearest_examples(problems, group, processes)}"
        )
    share = rollouts // processes
    per_device = max(n for n in range(1, min(share, most_per_device) + 1) if share % n == 0)
    return Batches(per_device, share // per_device, rollouts)


def nearest_examples(examples: int, group: int | None, processes: int) -> int:
    """The least examples_per_step, from `examples` up, that this many processes can share."""
    if group is None:
        return max(examples, processes)
    unit = processes // math.gcd(processes, group)
    return math.ceil(examples / unit) * unit
