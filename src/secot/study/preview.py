"""What `secot study --dry-run` prints: each step with its command and its price."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence

from secot.errors import printable
from secot.files import Row, free_disk
from secot.planning.shape import GIB
from secot.study import slurm
from secot.study.pricing import Price
from secot.study.steps import Schedule, Step
from secot.training.costs import HEADROOM


def preview(schedule: Schedule, prices: Mapping[Step, Price], with_slurm: bool) -> Row:
    """`prices` has the steps that would run."""
    steps = [_entry(step, price, with_slurm) for step, price in prices.items()]
    # Training's checkpoints go when it ends, so only the steps that run together add theirs up.
    passing = sorted((price.disk - price.kept for price in prices.values()), reverse=True)
    kept = sum(price.kept for price in prices.values())
    disk = kept + sum(passing if with_slurm else passing[: schedule.design.jobs])
    nearest, free = free_disk(schedule.out)
    notes = list(_notes(prices, schedule.design.smoke))
    if disk > free:
        notes.append(f"{nearest} has only {free / GIB:.0f} GiB free; choose another --out")
    return {
        "gpu_hours": _rounded(sum(price.gpus * price.hours for price in prices.values())),
        "disk_gib": _rounded(disk / GIB),
        "kept_disk_gib": _rounded(kept / GIB),
        "free_disk_gib": round(free / GIB),
        "hours_without_queue": _rounded(_longest_chain(prices)),
        "assumes": "formulas for A100s, with lengths from a sample of each step's problems; "
        "`secot check` rehearses GPU memory",
        "steps_in_all": len(schedule.steps),
        "steps": steps,
        "notes": notes,
    }


def _rounded(value: float) -> float:
    return round(value, 2) if value >= 1 else float(f"{value:.2g}")


def _entry(step: Step, price: Price, with_slurm: bool) -> Row:
    command = step.command()
    if with_slurm:
        command = slurm.sbatch_command(step, [], slurm.warning_seconds(step, price.stop_seconds))
    return {
        "name": step.link,
        "kind": step.kind,
        "after": [need.link for need in step.needs],
        "gpus": price.gpus,
        "hours": _rounded(price.hours),
        "gpu_hours": _rounded(price.gpus * price.hours),
        "hours_by_phase": {name: _rounded(s / 3600) for name, s in price.phases.items()},
        "disk_gib": _rounded(price.disk / GIB),
        "kept_disk_gib": _rounded(price.kept / GIB),
        "host_memory_gib": price.host_memory and _rounded(price.host_memory / GIB),
        "cannot_fit_share": price.cannot_fit and _rounded(price.cannot_fit),
        "command": command,
    }


def _longest_chain(prices: Mapping[Step, Price]) -> float:
    ends: dict[Step, float] = {}
    for step, price in prices.items():
        ends[step] = price.hours + max((ends.get(need, 0) for need in step.needs), default=0)
    return max(ends.values(), default=0)


def _notes(prices: Mapping[Step, Price], smoke: bool) -> Iterator[str]:
    for step, price in prices.items():
        card = step.resources.gpu_gib
        if step.resources.gpus and price.least_gpu_memory > (1 - HEADROOM) * card * GIB:
            yield (
                f"{step.link}: will not fit, since a GPU needs {price.least_gpu_memory / GIB:.0f} "
                f"of its {card:g} GiB before any activations; `secot check` names what would"
            )
        if price.cannot_fit and not smoke:  # A smoke test cuts replies short on purpose.
            yield (
                f"{step.link}: in a sample, the solver's trace exceeds the budget or the context "
                f"on {price.cannot_fit:.0%} of the problems"
            )
        asked = step.resources.memory_bytes
        if step.resources.gpus and asked and (price.host_memory or 0) > asked:
            yield (
                f"{step.link}: a node needs about {(price.host_memory or 0) / GIB:.0f} GiB, and "
                f"cluster.memory asks for {step.resources.memory}"
            )


def print_preview(found: Row, as_json: bool) -> None:
    if as_json:
        print(json.dumps(found, indent=2))
        return
    steps: Sequence[Row] = found["steps"]
    for step in steps:
        after = f", after {len(step['after'])} step(s)" if step["after"] else ""
        cost = f"{step['gpu_hours']:g} GPU hours, {step['disk_gib']:g} GiB"
        print(printable(f"{step['name']}{after}: {cost}\n    {shlex.join(step['command'])}"))
    print(f"{len(steps)} of {found['steps_in_all']} steps would run")
    print(
        f"about {found['gpu_hours']:g} GPU hours, and at least {found['hours_without_queue']:g} "
        f"hours from start to end; up to {found['disk_gib']:g} GiB of disk, of which "
        f"{found['kept_disk_gib']:g} stay ({found['assumes']})"
    )
    for note in found["notes"]:
        print(f"note: {printable(note)}")
