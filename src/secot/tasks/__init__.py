"""Tasks by name, problems from files, and the one road from a completion to a verdict."""

import importlib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from secot.errors import UserError, one_line
from secot.files import Row, file_hash, parse_json, stable_hash
from secot.tasks.base import MAX_ANSWER_CHARS, UNPARSABLE, Task, Verdict, user
from secot.tasks.code import own_files

__all__ = ["Task", "Verdict", "grade", "load_task", "read_problems", "user"]

BUILT_IN = {
    "gridworld": "secot.tasks.gridworld.task:Gridworld",
    "game24": "secot.tasks.game24:Game24",
    "gsm8k": "secot.tasks.gsm8k:Gsm8k",
    "prontoqa": "secot.tasks.prontoqa.task:ProntoQA",
}
TASK_CODE = "code of the task"
"""The name of `code_hash` among the inputs of a run."""


def load_task(name: str, options: Mapping[str, Any] | None = None) -> Task[Any]:
    """A built-in task, or a user's own as `my_package.module:MyTask`."""
    module, colon, attribute = BUILT_IN.get(name.lower(), name).partition(":")
    if not colon or not module or module.startswith("."):
        raise UserError(f"unknown task {name!r}; use {', '.join(BUILT_IN)} or module:Class")
    if name.lower() not in BUILT_IN and "" not in sys.path:
        sys.path.append("")
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise UserError(f"cannot load the task {name}: {one_line(error)}") from None
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise UserError(f"{name} is not a subclass of secot.tasks.Task")
    return cls(options)


def parse_problem(task: Task[Any], row: Any, where: str) -> Any:
    if isinstance(row, str) and row.lstrip().startswith("{"):
        row = parse_json(row, where)  # Tables often keep a nested column as JSON.
    if not isinstance(row, dict):
        raise UserError(f"{where}: a problem must be a JSON object")
    try:
        return task.parse(row)
    except KeyError as error:
        raise UserError(f"{where}: the problem lacks the key {error}") from None
    except (ValueError, TypeError, UserError) as error:
        raise UserError(f"{where}: {one_line(error)}") from None


def read_problems(task: Task[Any], path: Path) -> Iterator[tuple[Row, Any]]:
    """Each row and its problem, from a public file or from one of our data sets."""
    empty = True
    for where, row in task.read(path):
        empty = False
        yield row, parse_problem(task, row.get("problem", row), where)
    if empty:
        raise UserError(f"{path} holds no problems")


def content_key(task: Task[Any], problem: Any) -> int:
    return stable_hash(task.content(problem))


def grade(task: Task[Any], problem: Any, completion: str, cut_off: bool = False) -> Verdict:
    """The verdict that data, reward and evaluation all use."""
    if cut_off:
        return Verdict("cut off", "the token budget ran out before the model stopped")
    answer = task.find_answer(completion)
    if answer is None:
        return Verdict(UNPARSABLE, "the reply gives no final answer")
    if len(answer) > MAX_ANSWER_CHARS:
        return Verdict(UNPARSABLE, f"the answer is over {MAX_ANSWER_CHARS:,} characters")
    return task.check(problem, answer)


def source_hashes(task: Task[Any], draws: bool) -> dict[str, str]:
    """What decides a task's problems besides its options, for `run.json`: the files that `source`
    names, its code and, if the run `draws` any problem, the version of its generator."""
    hashes = {f"source {path.name}": file_hash(path) for path in task.source_files()}
    if draws and task.generator_version > 1:
        hashes["generated problems"] = f"version {task.generator_version}"
    return hashes | code_hash(task)


def code_hash(task: Task[Any]) -> dict[str, str]:
    """Of the files of a user's task. A built-in task has none."""
    hashes = [file_hash(file) for file in own_files(type(task))]
    return {TASK_CODE: f"{stable_hash(hashes):x}"} if hashes else {}
