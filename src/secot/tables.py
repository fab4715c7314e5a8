"""Rows of Parquet files and of Hub data sets. Neither needs torch.

    hf://datasets/openai/gsm8k/main/test        a split: OWNER/NAME[@REVISION][/CONFIG]/SPLIT
    hf://datasets/me/puzzles/data/24.csv        one file, told from a split by its suffix

`Path` turns the two slashes into one, so both spellings mean the same.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from secot.errors import UserError, one_line

_FILE_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")


class HubPath(NamedTuple):
    repository: str
    revision: str | None
    rest: tuple[str, ...]

    @property
    def is_file(self) -> bool:
        return bool(self.rest) and self.rest[-1].lower().endswith(_FILE_SUFFIXES)


def hub_path(path: Path) -> HubPath | None:
    """The place on the Hub that `path` names, or None for a local path."""
    if path.parts[:1] != ("hf:",):
        return None
    if len(path.parts) < 4 or path.parts[1] != "datasets":
        raise UserError(f"{path}: name a Hub data set as hf://datasets/OWNER/NAME[/CONFIG]/SPLIT")
    _, _, owner, name, *rest = path.parts
    name, _, revision = name.partition("@")
    return HubPath(f"{owner}/{name}", revision or None, tuple(rest))


def local_file(path: Path) -> Path:
    """`path` itself or, for a file on the Hub, its copy in the Hub client's cache."""
    place = hub_path(path)
    if place is None:
        return path
    from huggingface_hub import hf_hub_download

    try:
        name = "/".join(place.rest)
        return Path(
            hf_hub_download(place.repository, name, repo_type="dataset", revision=place.revision)
        )
    except Exception as error:  # The client's errors share no base class.
        raise UserError(f"cannot fetch {path}: {one_line(error)}") from None


def split_rows(place: HubPath) -> Iterator[dict[str, Any]]:
    """The rows of one split of a Hub data set."""
    if len(place.rest) not in (1, 2):
        raise UserError(
            f"name one split of {place.repository}, as in hf://datasets/{place.repository}/test "
            f"or hf://datasets/{place.repository}/CONFIG/test"
        )
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # A usage report, sent to S3.
    from datasets import load_dataset

    *config, split = place.rest
    try:
        table = load_dataset(place.repository, *config, split=split, revision=place.revision)
    except Exception as error:  # Those of the Hub client, of `datasets` and of Arrow.
        raise UserError(f"cannot load {place.repository}: {one_line(error)}") from None
    return map(without_padding, table)


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]

    try:
        with pyarrow.parquet.ParquetFile(local_file(path)) as file:
            for batch in file.iter_batches(batch_size=1024):
                yield from map(without_padding, batch.to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {path} as Parquet: {one_line(error)}") from None


class _Unpadded(dict[str, Any]):
    """A row without its null fields. A task whose own field is null can still index it."""

    nulls: frozenset[str] = frozenset()

    def __missing__(self, key: str) -> None:
        if key not in self.nulls:
            raise KeyError(key)


def without_padding(value: Any) -> Any:
    """A value as it was before it stood in a table, which gives each row every row's keys."""
    if hasattr(value, "tolist"):  # pandas turns lists into NumPy arrays.
        value = value.tolist()
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    row = _Unpadded({key: without_padding(item) for key, item in value.items() if item is not None})
    row.nulls = frozenset(value.keys() - row.keys())
    return row
