"""Typed settings, and the YAML files that hold them. `flags` reads them from a command line."""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from secot.errors import UserError, one_line
from secot.files import open_text

MAX_YAML_CHARS = 1_000_000
MAX_YAML_VALUES = 100_000


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        allow_inf_nan=False,
        defer_build=True,
    )

    positional: ClassVar[str | None] = None
    """The field that the command line takes without a flag."""

    @field_validator("*")
    @classmethod
    def _home_folder(cls, value: Any) -> Any:
        """No shell has seen a path that comes from a file."""
        if isinstance(value, Path) or (isinstance(value, str) and value.startswith("~/")):
            return type(value)(os.path.expanduser(value))
        return value

    @classmethod
    def help_epilog(cls) -> str | None:
        return None

    def unused(self) -> dict[str, str]:
        """The settings that the others leave without effect, each with words that say when."""
        return {}

    def stored(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    @classmethod
    def of(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Validate `values`; the first mistake becomes a `UserError` that names its key."""
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            # A misspelt key also makes a required one go missing; the spelling is the cause.
            first = min(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
            key = ".".join(map(str, first["loc"]))
            if first["type"] == "extra_forbidden":
                message = unknown_key(key, cls.model_fields)
            elif meant := [given for given in values if _are_synonyms(given, key)]:
                message = unknown_key(meant[0], [key])
            elif first["type"] == "missing":
                message = f"the setting {key} is required"
            else:
                reason = first["msg"].removeprefix("Value error, ")
                message = f"{key}: {reason}, not {first['input']!r:.80}" if key else reason
            raise UserError(f"{where}: {message}" if where else message) from None


_SYNONYMS = (
    {"out", "output_dir", "output"},
    {"model", "model_name_or_path"},
    {"data", "dataset", "dataset_name"},
)
"""Training has Hugging Face's names, and the other commands have shorter ones."""


def _are_synonyms(one: str, other: str) -> bool:
    return one != other and any({one, other} <= alike for alike in _SYNONYMS)


def unknown_key(key: str, known: Iterable[str]) -> str:
    names = list(known)
    close = [name for name in names if _are_synonyms(key, name)]
    close = close or difflib.get_close_matches(key.lower(), names, n=1)
    return f"unknown setting {key!r}" + (f"; did you mean {close[0]!r}?" if close else "")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {key.value} stands twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _construct_integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as octal, and 12:00:00 in base 60. People mean ten, and a time."""
    if ":" in node.value:
        return node.value
    return int(node.value) if node.value.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)


def parse_yaml(text: str, where: str) -> Any:
    if len(text) > MAX_YAML_CHARS:
        raise UserError(f"{where}: settings may have at most {MAX_YAML_CHARS:,} characters")
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{where}: not valid YAML ({one_line(error)})") from None
    values = [document]
    for value in values:  # Aliases can make a short file stand for an endless one.
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        if len(values) > MAX_YAML_VALUES:
            raise UserError(f"{where}: settings may hold at most {MAX_YAML_VALUES:,} values")
    return document


def find_config(name: str | Path) -> Path:
    """A user's file or, failing that, the shipped one of that name (`configs/sft/...`)."""
    shipped = Path(__file__).parent / name
    return shipped if not Path(name).exists() and shipped.is_file() else Path(name)


def read_config(name: str | Path) -> dict[str, Any]:
    with open_text(find_config(name)) as file:
        values = parse_yaml(file.read(), str(name))
    if not isinstance(values, dict):
        raise UserError(f"{name}: expected lines of the form `key: value`")
    return values


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win; mappings are merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merge(merged[key], value) if both else value
    return merged
