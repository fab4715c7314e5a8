"""`secot bench`: our speed beside a peer's, in turns, on the same model and inputs."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from pydantic import Field

from secot.errors import UserError
from secot.files import Row, read_json, write_json
from secot.settings import Settings

SETTINGS = "settings.json"
BENCHMARKS = {
    "eval": "inference:evaluation",
    "sft": "sft:sft",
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
    """In place of a tiny model: any for sft, and a Gridworld SE-CoT checkpoint for eval."""
    random_weights: bool = False
    """For sft, take only the shape and the tokenizer of --model."""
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


def bench(settings: BenchSettings) -> list[Row]:
    """Print the rows, and return them."""
    if settings.random_weights and not (settings.model and settings.names == ["sft"]):
        raise UserError("random_weights is for `secot bench sft --model MODEL`")
    with TemporaryDirectory(prefix="secot-bench-") as folder:
        write_json(Path(folder, SETTINGS), settings.model_dump(mode="json", by_alias=True))
        rows = [row for name in settings.names or BENCHMARKS for row in _run(name, Path(folder))]
    print(json.dumps(rows, indent=2) if settings.as_json else "\n".join(map(line, rows)))
    return rows


def _run(name: str, folder: Path) -> list[Row]:
    """Whatever the worker and its libraries print goes to stderr."""
    command = [sys.executable, "-m", "secot.bench.worker", str(folder), name]
    status = subprocess.run(command, stdout=2, check=False).returncode
    if not (folder / f"{name}.json").exists():
        raise UserError(f"the benchmark {name} ended with status {status}; see above")
    result = read_json(folder / f"{name}.json")
    if "error" in result:
        raise UserError(result["error"])
    return result["rows"]


def line(row: Row) -> str:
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
