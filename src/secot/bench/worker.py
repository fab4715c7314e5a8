"""Part of a benchmark, in a process of its own: `python -m secot.bench.worker FOLDER NAME PART`.

vLLM, compiled code and the allocator all leave state behind, which would crash or slow the next.
The folder holds the settings, and the inputs that benchmarks share.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path

from secot.bench.run import RESULT, SETTINGS, BenchSettings, line
from secot.errors import UserError
from secot.files import Row, read_json, write_json

_BEARS_ON_SPEED = ("LD_PRELOAD", "OMP_NUM_THREADS", "TORCH_COMPILE_DISABLE")


def rows_of(name: str, part: str, settings: BenchSettings, folder: Path) -> Iterator[Row]:
    from secot.bench.inputs import Inputs
    from secot.bench.timing import measure

    # vLLM adds to these as it starts.
    environment = {key: os.environ[key] for key in _BEARS_ON_SPEED if key in os.environ}
    seen = set()
    for case in pkgutil.resolve_name(f"secot.bench.{part}")(Inputs(folder, settings)):
        if settings.only_small and case.case in seen:
            continue
        seen.add(case.case)
        row: Row = {"name": name, "model": None, "pretrained": False, "environment": environment}
        row |= measure(case, settings.repeats, settings.profile)
        print(line(row), flush=True)
        yield row


def main(folder: Path, name: str, part: str) -> None:
    settings = BenchSettings.of(read_json(folder / SETTINGS))
    try:
        result: Row = {"rows": list(rows_of(name, part, settings, folder))}
    except UserError as error:
        result = {"error": str(error)}
    write_json(folder / RESULT, result)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
