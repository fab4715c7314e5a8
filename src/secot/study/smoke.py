"""`--scale smoke`: a study's real models on its real resources, for a few steps of every phase.

Whatever decides memory stays: the batch, the lengths of rows and of rollouts, and the sharding.
Amounts of work are capped after all other settings are merged, so no method can raise them again.
"""

from typing import Any

from secot.files import Row
from secot.tasks import load_task

SMOKE = "smoke"
STEPS = 3
_ROWS, _PROPOSED_ROWS, _PROBLEMS = 128, 16, 4
_REPLY_TOKENS = 256


def capped(kind: str, values: Row, problems_per_step: int | None) -> Row:
    """`problems_per_step` is what one GRPO step needs, and so what a probe must plan for it."""
    values = dict(values)
    if kind == "data":
        _cap_data(values)
    elif kind in ("sft", "grpo"):
        _cap(values, candidates=2, validation_count=_PROBLEMS)
        values["max_steps"] = STEPS
        values["validation"] = dict(values.get("validation", {}))
        _cap(values["validation"], max_new_tokens=_REPLY_TOKENS)
        if kind == "grpo":
            _cap(values, hard_rollouts=_PROBLEMS)
            values |= {"count": problems_per_step, "no_signal_steps": 0, "only_hard": False}
    elif kind == "eval":
        _cap_problems(values, _PROBLEMS)
        _cap(values, max_new_tokens=_REPLY_TOKENS)
        if values.get("method") == "tot":
            values["tot"] = dict(values.get("tot", {}))
            _cap(values["tot"], max_depth=2)
    elif kind == "round":
        _cap(values, count=_PROPOSED_ROWS, validation_count=_PROBLEMS, max_new_tokens=_REPLY_TOKENS)
    elif kind == "probe":
        values.pop("count", None)
        _cap_problems(values, problems_per_step or _PROBLEMS)
        _cap(values, rollouts=2, rare_effort=0)
    return values


def _given(values: Row, key: str, default: int) -> int:
    """Anything but a count is left for the step's own settings to judge."""
    value: Any = values.get(key)
    return value if type(value) is int and value >= 0 else default


def _cap(values: Row, **most: int) -> None:
    for key, limit in most.items():
        values[key] = min(limit, _given(values, key, limit))


def _cap_problems(values: Row, most: int) -> None:
    _cap(values, count=most)
    if isinstance(values.get("sizes"), dict):
        values["sizes"] = dict(values["sizes"])
        _cap(values["sizes"], **dict.fromkeys(values["sizes"], most))


def _cap_data(values: Row) -> None:
    most = _PROPOSED_ROWS if values.get("proposer") else _ROWS
    if values.get("problems") or values.get("traces"):
        return
    if values.get("count") or values.get("split"):
        _cap(values, count=most)
        return
    sizes = load_task(values["task"], values.get("task_options")).split_sizes()
    sizes |= values.get("sizes", {})
    _cap(sizes, **{split: most if split == "train" else _PROBLEMS for split in sizes})
    values["sizes"] = sizes
