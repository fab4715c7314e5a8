"""The benchmarks of building data and of GRPO."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from secot.bench import peers
from secot.bench.inputs import SMALL_WORLDS, Inputs
from secot.bench.timing import Case, Side
from secot.data.build import DataSettings, build_data
from secot.files import Row, load_rows, read_rows
from secot.models.codec import Codec
from secot.records.folders import remove
from secot.tasks import grade
from secot.training import grpo_start, grpo_trainer
from secot.training.corpus import Corpus
from secot.training.grpo_problems import Problems
from secot.training.grpo_settings import TRAINER_DEFAULTS, GrpoSettings

_QUIET: Row = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}


def data(inputs: Inputs) -> Iterator[Case]:
    name = inputs.tokenizer_name
    tokenizer = Codec.load(name).tokenizer if name else inputs.stand_in

    def build(size: int) -> None:
        build_data(DataSettings(task="gridworld", count=size, out=inputs.folder / "built"))

    def ours(size: int) -> Callable[[], None]:
        remove(inputs.folder / "built")
        return partial(build, size)

    def peer() -> Callable[[], int]:
        rows = (row for _, row in read_rows(inputs.folder / "built/train.jsonl"))
        texts = ["\n".join(m["content"] for m in row["prompt"] + row["completion"]) for row in rows]
        return partial(peers.count_tokens, tokenizer, texts)

    label = (
        "tokenizing with "
        f"{Path(name).name if name else 'a stand-in for Qwen, as --tokenizer is not given'}"
    )
    for size in (5_000, 50_000):
        yield Case("se-cot traces", size, 1, partial(ours, size), {label: peer}, agree=None)


def _timed(make: Callable[[], Any], key: str) -> Side:
    def side() -> Callable[[], float]:
        trainer = make()

        def train() -> float:
            trainer.train()
            return fmean(row[key] for row in trainer.state.log_history if key in row)

        return train

    return side


def grpo(inputs: Inputs) -> Iterator[Case]:
    model = inputs.trained("cot", steps=200)
    folder = inputs.data(trace="cot", problems=inputs.known, task_options=SMALL_WORLDS)
    task, rows = Corpus.open(folder, None).task, load_rows(folder / "train.jsonl")
    worlds = [task.parse(row["problem"]) for row in rows]

    def solves(number: int, text: str) -> bool:
        return grade(task, worlds[number], text).failure is None

    for size in (16, 160):
        options = _QUIET | {"per_device_train_batch_size": size, "max_steps": 4, "use_vllm": False}
        options |= {"max_completion_length": 200, "shuffle_dataset": False}
        paths = {"model_name_or_path": model, "dataset_name": folder, "output_dir": inputs.fresh()}
        settings = GrpoSettings.of(options | paths | {"validation_count": 0, "no_signal_steps": 0})
        settings.work.mkdir(parents=True)
        problems = Problems(settings)
        grpo_start.prepare(problems, settings.config())
        ours = _timed(partial(grpo_trainer.build, problems, settings.config()), "reward")
        options = TRAINER_DEFAULTS | options | {"output_dir": str(inputs.fresh())}
        stock = partial(
            peers.grpo_trainer, model, [row["prompt"] for row in rows], solves, **options
        )
        sides = {"GRPOTrainer": _timed(stock, "reward")}
        yield Case("rollouts per step", size, 2, ours, sides, partial(_alike, 4 * size))


def _alike(rollouts: int, one: float, other: float) -> bool:
    """Mean rewards, within three standard errors."""
    return abs(one - other) < 3 * math.sqrt(0.5 / rollouts)
