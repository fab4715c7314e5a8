"""Our checkers as rewards for other trainers: 1.0 where `secot eval` says correct, and else 0.0.

    GRPOTrainer(model, reward_funcs=reward_for("gridworld"), train_dataset=dataset)

verl runs this file by its path, under another module name, and calls `compute_score`.
`docs/rewards.md` shows both.
"""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from secot.errors import UserError
from secot.tables import without_padding
from secot.tasks import BUILT_IN, Task, grade, load_task, parse_problem
from secot.traces.messages import message_text

__all__ = ["compute_score", "reward_for"]

Completion = str | Sequence[Mapping[str, Any]]


class Reward:
    """A reward function in TRL's convention. It is a class so that it can be pickled."""

    def __init__(self, task: Task[Any]) -> None:
        self.task = task
        self.__name__ = "correct"  # TRL logs the reward under this name.

    def __call__(
        self,
        completions: Sequence[Completion],
        problem: Sequence[Any] | None = None,
        **from_trainer: Any,
    ) -> list[float]:
        if problem is None:
            raise UserError(
                "the reward needs the data set's `problem` column; keep it, and leave "
                "remove_unused_columns false"
            )
        cut_off = _cut_off(from_trainer) or [False] * len(completions)
        return [
            _score(self.task, row, _text_of(completion), is_cut_off)
            for row, completion, is_cut_off in zip(problem, completions, cut_off, strict=True)
        ]


def reward_for(task: str | Task[Any]) -> Reward:
    """A reward function for a stock `GRPOTrainer`, over a data set's `problem` column."""
    return Reward(load_task(task) if isinstance(task, str) else task)


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None
) -> float:
    """verl's convention: the task's name, the reply, and the problem as a dict or as JSON."""
    return _score(_task_named(str(data_source)), ground_truth, solution_str, cut_off=False)


def _score(task: Task[Any], row: Any, reply: str, cut_off: bool) -> float:
    problem = parse_problem(task, without_padding(row), "the reward's problem")
    return float(grade(task, problem, reply, cut_off).correct)


@cache
def _task_named(name: str) -> Task[Any]:
    """The name comes from a data file, and a file alone never makes us import a module."""
    module, colon, _ = name.partition(":")
    if name.lower() not in BUILT_IN and colon and module not in sys.modules:
        raise UserError(
            f"data_source names the task {name}; to allow it, import {module} in the file that "
            "gives verl its compute_score"
        )
    return load_task(name)


def _text_of(completion: Completion) -> str:
    """A conversational completion is a list of messages. Its thinking may stand apart."""
    if isinstance(completion, str):
        return completion
    replies = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return (message_text(dict(replies[-1])) if replies else None) or ""


def _cut_off(from_trainer: Mapping[str, Any]) -> list[bool] | None:
    """Which replies ran out of tokens, or None where no trainer is calling.

    TRL decodes replies without their stop token, and does not say which ones it cut. It does pass
    their ids and a method of its own, which leads to the trainer and so to its stop tokens.
    """
    trainer = getattr(from_trainer.get("log_metric"), "__self__", None)
    stop_ids = getattr(trainer, "eos_token_ids", None)
    if stop_ids is None:
        return None
    return [not ids or ids[-1] not in stop_ids for ids in from_trainer["completion_ids"]]
