"""Typed settings, from a YAML file and from flags. A flag wins wherever it stands."""

import argparse
import difflib
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from secot.errors import UserError, one_line
from secot.files import open_text

MAX_YAML_CHARS = 1_000_000
MAX_YAML_VALUES = 100_000
_HOLD_NAMES = ("methods", "models", "tasks", "tests", "sizes")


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
        return Path(os.path.expanduser(value)) if isinstance(value, Path) else value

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
            elif first["type"] == "missing":
                message = f"the setting {key} is required"
            else:
                reason = first["msg"].removeprefix("Value error, ")
                message = f"{key}: {reason}, not {first['input']!r:.80}" if key else reason
            raise UserError(f"{where}: {message}" if where else message) from None


S = TypeVar("S", bound=Settings)


def unknown_key(key: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(key.lower(), list(known), n=1)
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that an annotation allows."""
    origin = typing.get_origin(annotation)
    if origin in (list, dict) or origin is None:
        nested = isinstance(annotation, type) and not origin and issubclass(annotation, Settings)
        return {dict if nested else origin or annotation}
    return {kind for argument in typing.get_args(annotation) for kind in _kinds(argument)}


def parse_arguments(cls: type[S], arguments: Sequence[str], prog: str) -> S:
    parser = _Parser(
        prog=prog, description=cls.__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of these settings.")
    for name, field in cls.model_fields.items():
        kinds = _kinds(field.annotation)
        text = (field.description or "").replace("%", "%%")
        if not field.is_required() and field.default and dict not in kinds:
            text += f" (default: {field.default})"
        if name == cls.positional:
            parser.add_argument(name, nargs="*" if list in kinds else "?", help=text)
            continue
        key = field.alias or name
        flags = dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"])
        options: dict[str, Any] = {"metavar": "X"}
        if bool in kinds:
            options = {"nargs": "?", "const": True, "metavar": "BOOL"}
        elif list in kinds:
            options["nargs"] = "+"
        elif dict in kinds:
            options = {"type": lambda text, key=key: parse_yaml(text, key), "metavar": "{K: V}"}
        parser.add_argument(*flags, dest=key, help=text, **options)
    known, rest = parser.parse_known_args(arguments)
    given: dict[str, Any] = {k: None if v == "null" else v for k, v in vars(known).items()}
    config = read_config(given.pop("config")) if "config" in given else {}
    return cls.of(merge(config, given, _other_flags(rest)))


def _other_flags(arguments: list[str]) -> dict[str, Any]:
    """Flags that are not fields: a trainer's own settings, `--a.b value`, or mistakes."""
    words = [part for a in arguments for part in (a.split("=", 1) if a[:2] == "--" else [a])]
    values: dict[str, Any] = {}
    while words:
        flag = words.pop(0)
        if not flag.startswith("--"):
            raise UserError(f"unexpected argument {flag!r}")
        value: Any = parse_yaml(words.pop(0), flag) if words and words[0][:2] != "--" else True
        for key in reversed(_keys_of(flag)):
            value = {key: value}
        values = merge(values, value)
    return values


def _keys_of(flag: str) -> list[str]:
    """A hyphen in a setting means an underscore. In a name that a user chose, it is itself."""
    keys: list[str] = []
    is_name = False
    for part in flag[2:].split("."):
        keys.append(part if is_name else part.replace("-", "_"))
        is_name = not is_name and keys[-1] in _HOLD_NAMES
    return keys
