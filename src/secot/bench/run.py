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

SETTINGS, RESULT = "settings.json", "result.json"
BENCHMARKS = {
    "eval": ["evaluation:one_sequence", "evaluation:tree_mode", "evaluation:always_wrong"],
    "sft": ["sft:sft"],
    "grpo": ["grpo:grpo"],
    "search": ["search:search"],
    "probe": ["probe:probe"],
    "data": ["data:data"],
}
"""The parts of each. A part has one model, and a process of its own."""


class BenchSettings(Settings):
    """Time secot against a peer. A ratio is the peer's time over ours."""

    names: list[Literal["eval", "sft", "grpo", "search", "probe", "data"]] = Field(default=[])
    """The benchmarks to run (default: all)."""
    model: str | None = None
    """A Gridworld checkpoint, or a pretrained model to fine-tune for a few minutes (default:
    SmolLM2-135M on a CPU, and Qwen2.5-0.5B on a GPU)."""
    cache: Path | None = None
    """Where those fine-tuned models are kept (default: ~/.cache/secot/bench)."""
    random_weights: bool = False
    """For sft, take only the shape and the tokenizer of --model."""
    problems: Path | None = None
    """Worlds in place of the model's test split, for all but sft and data."""
    count: int | None = Field(default=None, ge=1)
    """Problems in each row, or for grpo in each step, in place of the usual sizes."""
    tokenizer: str | None = None
    """For data, the peer's tokenizer, such as Qwen/Qwen2.5-0.5B."""
    repeats: int = Field(default=3, ge=1)
    """Turns of each side. Long cases stop after two."""
    only_small: bool = False
    """Leave out the larger size."""
    profile: bool = False
    """For the slower rows, also say where our side's time goes."""
    as_json: bool = Field(default=False, alias="json")

    positional = "names"


def bench(settings: BenchSettings) -> list[Row]:
    """Print the rows, and return them."""
    if settings.random_weights and not (settings.model and settings.names == ["sft"]):
        raise UserError("random_weights is for `secot bench sft --model MODEL`")
    with TemporaryDirectory(prefix="secot-bench-") as folder:
        write_json(Path(folder, SETTINGS), settings.model_dump(mode="json", by_alias=True))
        rows = []
        for name in settings.names or BENCHMARKS:
            found = [row for part in BENCHMARKS[name] for row in _run(name, part, Path(folder))]
            if not found:
                print(f"{name} cannot use the format of {settings.model}", file=sys.stderr)
            rows += found
    if not rows:
        raise UserError("no benchmark ran; give another model, or other names")
    print(json.dumps(rows, indent=2) if settings.as_json else "\n".join(map(line, rows)))
    return rows


def _run(name: str, part: str, folder: Path) -> list[Row]:
    """Whatever the worker and its libraries print goes to stderr."""
    command = [sys.executable, "-m", "secot.bench.worker", str(folder), name, part]
    (folder / RESULT).unlink(missing_ok=True)
    status = subprocess.run(command, stdout=2, check=False).returncode
    if not (folder / RESULT).exists():
        raise UserError(f"the benchmark {name} ended with status {status}; see above")
    result = read_json(folder / RESULT)
    if "error" in result:
        raise UserError(result["error"])
    return result["rows"]


def line(row: Row) -> str:
    agreement = {True: "results agree", False: "RESULTS DIFFER", None: None}[row["agree"]]
    head = "{name} ({case}, {size:,}): {ratio:.2f}x"
    if row["turns"] > 1:
        head += " ({ratio_low:.2f} to {ratio_high:.2f})"
    head += " against {peer}"
    seconds = "{our_seconds:.3g} against {peer_seconds:.3g} s of {clock} time".format(**row)
    success = None if row["success"] is None else f"success {row['success']:.0%}"
    parts = [head.format(**row), seconds, success, agreement]
    return "; ".join(filter(None, [*parts, str(row.get("profile", ""))]))
