"""Records of earlier format versions, as today's. Files are never rewritten, only read this way."""

import re
from collections.abc import Callable
from pathlib import PurePath

from secot.files import Row

FORMAT_VERSION = 2


def migrated(kind: str, values: Row) -> Row:
    """`kind` is the name of the record's class."""
    if values.get("format_version", 1) == 1 and kind in _FROM_VERSION_1:
        return _FROM_VERSION_1[kind](values)
    return values


def _run(values: Row) -> Row:
    """A study told a snapshot from its method by the label. Now the evaluation says so itself."""
    results = [(re.sub(r", step \d+$", "", name), path) for name, path in values.get("results", [])]
    settings = values.get("settings", {})
    if server := settings.get("server"):  # A URL may no longer hold a login or a query.
        settings = settings | {"server": re.sub(r"(?<=://)[^/@]*@|[?#].*", "", server)}
    return values | {"results": results, "settings": settings}


def _card(values: Row) -> Row:
    return values | {"proposed": bool(values.get("bootstrap"))}


def _checkpoint(values: Row) -> Row:
    flags = {key: bool(values.get(key)) for key in ("proposed", "from_scratch")}
    return values | flags | {"snapshot": "validation" not in values}


def _summary(values: Row) -> Row:
    """Version 1 copied a few keys of the checkpoint's record. Version 2 embeds the record."""
    training_seed, seed = values.get("seeds", (None, None))
    if training_seed is None:
        return values | {"seed": seed}
    checkpoint = {
        **{key: values[key] for key in ("task", "format", "method", "step", "validation")},
        "seed": training_seed,
        "snapshot": PurePath(values["model"]).parts[-2:] == ("steps", str(values["step"])),
    }
    return values | {"seed": seed, "checkpoint": checkpoint}


def _probe_summary(values: Row) -> Row:
    """Its `format` was that of the guidance, whatever the model had learned."""
    return values | {"guidance_format": values["format"], "format": None}


_FROM_VERSION_1: dict[str, Callable[[Row], Row]] = {
    "RunRecord": _run,
    "DataCard": _card,
    "Checkpoint": _checkpoint,
    "Summary": _summary,
    "ProbeSummary": _probe_summary,
}
