"""`secot bench`: our speed beside a peer's, in turns, on the same model and inputs."""

import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import Field

from secot.files import Row
from secot.settings import Settings

_BENCHMARKS = {
    "eval": "inference:evaluation",
    "sft": "training:sft",
    "grpo": "training:grpo",
    "search": "inference:search",
    "probe": "inference:probe",
    "data": "training:data",
}


class BenchSettings(Settings):
    """Time secot against a peer. A ratio is the peer's time over ours."""

    names: list[Literal["eval", "sft", "grpo", "search", "probe", "data"]] = Field(default=[])
    """The benchmarks to run (default: all)."""
    model: str | None = None
    """For eval and sft, a Gridworld SE-CoT checkpoint in place of a tiny one."""
    problems: Path | None = None
    """For eval, 80 or more worlds in place of our small ones."""
    tokenizer: str | None = None
    """For data, the peer's tokenizer, such as Qwen/Qwen2.5-0.5B."""
    repeats: int = Field(default=3, ge=1)
    """Turns of each side. Long cases stop after two."""
    only_small: bool = False
    """Leave out the larger size."""
    profile: bool = False
    """Where a target is missed, also say where our side's time goes."""
    as_json: bool = Field(default=False, alias="json")

    positional = "names"


@contextmanager
def _libraries_to_stderr() -> Iterator[None]:
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def bench(settings: BenchSettings) -> list[Row]:
    """Print the rows, and return them."""
    rows: list[Row] = []
    with _libraries_to_stderr(), TemporaryDirectory(prefix="secot-bench-") as folder:
        from secot.bench.inputs import Inputs
        from secot.bench.timing import measure, profile

        inputs = Inputs(Path(folder), settings.model, settings.problems, settings.tokenizer)
        for name in settings.names or _BENCHMARKS:
            seen = set()
            for case in pkgutil.resolve_name(f"secot.bench.{_BENCHMARKS[name]}")(inputs):
                if not (settings.only_small and case.case in seen):
                    seen.add(case.case)
                    rows.append({"name": name, **measure(case, settings.repeats)})
                    if settings.profile and rows[-1]["ratio"] < (case.target or 0):
                        rows[-1]["profile"] = profile(case)
                    print(_line(rows[-1]))
    print(json.dumps(rows, indent=2) if settings.as_json else "\n".join(map(_line, rows)))
    return rows


def _line(row: Row) -> str:
    target = (
        row["target"]
        and f"target {row['target']:g} {'met' if row['ratio'] >= row['target'] else 'MISSED'}"
    )
    agreement = {True: "results agree", False: "RESULTS DIFFER", None: None}[row["agree"]]
    memory = f"{row['our_peak_mib']:,} against {row['peer_peak_mib']:,} MiB"
    head = (
        "{name} ({case}, {size:,}): {ratio:.2f}x ({ratio_low:.2f} to {ratio_high:.2f}) against "
        "{peer}"
    )
    return "; ".join(
        filter(None, [head.format(**row), target, agreement, memory, str(row.get("profile", ""))])
    )
