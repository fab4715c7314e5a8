"""A command line as settings. argparse splits it, and pydantic checks the values.

    secot sft --config run.yaml --seed 2 --tiny.merges 40 --learning_rate 1e-4

`--seed` is a field of the settings. `--tiny.merges` is a key inside one, and `--learning_rate` is
the trainer's. Such open flags cannot be listed in advance, so each is declared to argparse when it
is seen, with a YAML value. A flag wins over the file, wherever it stands.

pydantic-settings cannot read these command lines: it takes neither `--splits a b` nor a key inside
a mapping, and a flag that it does not know is an error or is dropped.
"""

import argparse
import re
import typing
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

from pydantic.fields import FieldInfo

from secot.errors import UserError
from secot.settings import Settings, merge, parse_yaml, read_config

S = TypeVar("S", bound=Settings)

_HOLD_NAMES = ("methods", "models", "tasks", "tests", "sizes")
"""Settings whose keys are names that a user chose."""
_TRUTH_VALUES = {"true", "false", "yes", "no", "on", "off", "1", "0", "t", "f", "y", "n", "null"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_arguments(cls: type[S], arguments: Sequence[str], prog: str) -> S:
    parser = _Parser(
        prog=prog,
        description=cls.__doc__,
        epilog=cls.help_epilog(),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--config",
        action="append",
        metavar="FILE",
        help="A YAML file of these settings. A later one wins.",
    )
    actions = [_declare(parser, cls, name, field) for name, field in cls.model_fields.items()]
    declared = {"--help", "--config", *(flag for each in actions for flag in each.option_strings)}
    switches = {flag for each in actions if each.const for flag in each.option_strings}

    words = _with_truth_values(arguments, switches)
    flags = (word.partition("=")[0] for word in words if word.startswith("--") and word != "--")
    open_flags = [flag for flag in dict.fromkeys(flags) if flag not in declared]
    for flag in open_flags:
        read = partial(parse_yaml, where=flag)
        parser.add_argument(
            flag, dest=flag, nargs="?", const=True, type=read, help=argparse.SUPPRESS
        )

    given = vars(parser.parse_intermixed_args(words))
    nested = [_nested(flag, given.pop(flag)) for flag in open_flags if flag in given]
    files = [read_config(file) for file in given.pop("config", []) if file != "null"]
    fields = {key: None if value == "null" else value for key, value in given.items()}
    return cls.of(merge(*files, fields, *nested))


def _declare(parser: _Parser, cls: type[Settings], name: str, field: FieldInfo) -> argparse.Action:
    kinds = _kinds(field.annotation)
    text = (field.description or "").replace("%", "%%")
    if not field.is_required() and field.default and dict not in kinds:
        text += f" (default: {field.default})"
    if name == cls.positional:
        return parser.add_argument(name, nargs="*" if list in kinds else "?", help=text)
    key = field.alias or name
    options: dict[str, Any] = {"metavar": "X"}
    if bool in kinds:
        options = {"nargs": "?", "const": True, "metavar": "BOOL"}
    elif list in kinds:
        options["nargs"] = "+"
    elif dict in kinds:
        options = {"type": partial(parse_yaml, where=key), "metavar": "{K: V}"}
    spellings = dict.fromkeys([f"--{key}", f"--{key.replace('_', '-')}"])
    return parser.add_argument(*spellings, dest=key, help=text, **options)


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that an annotation allows."""
    origin = typing.get_origin(annotation)
    if origin in (list, dict) or origin is None:
        nested = isinstance(annotation, type) and not origin and issubclass(annotation, Settings)
        return {dict if nested else origin or annotation}
    return {kind for argument in typing.get_args(annotation) for kind in _kinds(argument)}


def _with_truth_values(arguments: Sequence[str], switches: set[str]) -> list[str]:
    """A switch takes the next word only if that is a truth value, so `--dry-run FILE` works.

    A negative number is joined to its flag, since argparse would take -1e-3 for a flag itself.
    """
    words: list[str] = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word in switches and following.lower() not in _TRUTH_VALUES:
            words.append(f"{word}=true")
        elif re.match(r"-\.?[0-9]", word) and words and re.fullmatch("--[^=]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _nested(flag: str, value: Any) -> dict[str, Any]:
    """`--a.b-c 1` is {a: {b_c: 1}}. In a name that a user chose, a hyphen is itself."""
    keys: list[str] = []
    is_name = False
    for part in flag.removeprefix("--").split("."):
        keys.append(part if is_name else part.replace("-", "_"))
        is_name = not is_name and keys[-1] in _HOLD_NAMES
    for key in reversed(keys):
        value = {key: value}
    return value
