"""The error that a user can fix. The command line prints it as one line and exits with status 2."""

import importlib.util
import re


class UserError(Exception):
    """A mistake in a setting or an input. The message names the cause and, if it can, the fix."""


class Interrupted(Exception):
    """The work was saved and stopped on request. The same command goes on from there."""


def require(package: str, extra: str) -> None:
    """Refuse to go on without an optional package."""
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{package} is not installed; in a checkout, run: pip install '.[{extra}]'")


def printable(text: str) -> str:
    """Spell out control characters, so that a model's text cannot steer the terminal."""
    return re.sub(
        "[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text
    )


def one_line(error: BaseException) -> str:
    """A library's message, as it can stand inside one of ours."""
    return " ".join(str(error).split())[:400]
