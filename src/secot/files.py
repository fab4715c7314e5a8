"""Reading rows, and writing files that are either whole or absent."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from secot.errors import UserError
from secot.tables import hub_path, local_file, parquet_rows, split_rows

Row = dict[str, Any]

MAX_ROW_CHARS = 16_000_000


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    try:
        with local_file(path).open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in row if keys.count(k) > 1)!r} stands twice")
    return row


def parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except RecursionError:
        raise UserError(f"{where}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{where}: not valid JSON ({error})") from None


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        return parse_json(file.read(), str(path))


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row of JSONL, a JSON list, Parquet or a Hub data set, with its place for messages."""
    for where, row in _read_values(path):
        if not isinstance(row, dict):
            raise UserError(f"{where}: expected a JSON object, found {type(row).__name__}")
        yield where, row


def _read_values(path: Path) -> Iterator[tuple[str, Any]]:
    place = hub_path(path)
    if place and not place.is_file:
        yield from _numbered(path, split_rows(place))
    elif path.suffix.lower() == ".parquet":
        yield from _numbered(path, parquet_rows(path))
    else:
        with open_text(path) as file:
            yield from _json_values(path, file)


def _numbered(path: Path, values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{path}, row {number}", value) for number, value in enumerate(values, 1))


def _json_values(path: Path, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """One JSON document, or a value to a line. People save either under either suffix."""
    is_first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if not line.strip():
            continue
        if is_first and _opens_document(path, line):
            document = parse_json("\n" * (number - 1) + line + file.read(), str(path))
            yield from _numbered(path, document if isinstance(document, list) else [document])
            return
        is_first, where = False, f"{path}, row {number}"
        if len(line) > MAX_ROW_CHARS:
            raise UserError(f"{where}: a row may have at most {MAX_ROW_CHARS:,} characters")
        yield where, parse_json(line, where)


def _opens_document(path: Path, first_line: str) -> bool:
    line = first_line.strip()
    if line.startswith("[") or line == "{":
        return True
    is_whole_row = line.endswith("}") and len(first_line) <= MAX_ROW_CHARS
    return path.suffix.lower() == ".json" and not is_whole_row


def load_rows(path: Path) -> list[Row]:
    return [row for _, row in read_rows(path)]


@contextmanager
def atomic(path: Path) -> Iterator[IO[str]]:
    """Write beside `path`, and move the result into place only when it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(value, indent=2) + "\n")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic(path) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


class Journal:
    """Rows that outlive a kill. A last line that the kill tore is discarded on opening."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[Row] = []
        if path.exists():
            with path.open("r+b") as file:
                whole = [line for line in file if line.endswith(b"\n")]
                file.truncate(sum(map(len, whole)))
            self.rows = [json.loads(line) for line in whole]

    def extend(self, rows: Sequence[Row]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())
        self.rows += rows


def free_disk(folder: Path) -> tuple[Path, int]:
    """The nearest place to `folder` that exists, and its free bytes."""
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    return nearest, shutil.disk_usage(nearest).free


def file_hash(path: Path) -> str:
    """Of a file's bytes, or of the rows of a Hub data set's split."""
    place = hub_path(path)
    if place and not place.is_file:
        digest = hashlib.sha256()
        for row in split_rows(place):
            digest.update(json.dumps(row, sort_keys=True, default=str).encode())
        return digest.hexdigest()
    path = local_file(path)
    with open_text(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stable_hash(*parts: object) -> int:
    """63 bits that depend on `parts` alone: the same in every process and release."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1
