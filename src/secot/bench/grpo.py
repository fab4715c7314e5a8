"""The benchmark of GRPO: whole steps, rollouts included. The first two are not timed."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from secot.bench import sides
from secot.bench.clock import now
from secot.bench.evaluation import ONE_SEQUENCE
from secot.bench.fine_tuning import trains_in_bfloat16
from secot.bench.inputs import Inputs
from secot.bench.peers.backends import ON_GPU
from secot.bench.peers.grpo import grpo_trainer as stock_trainer
from secot.bench.peers.sft import CAN_COMPILE
from secot.bench.timing import Apart, Case, Outcome, Side, rates_agree
from secot.engines.vllm_engine import vllm_defaults
from secot.files import Row, load_rows, write_json, write_rows
from secot.tasks import grade
from secot.training import grpo_start, grpo_trainer
from secot.training.corpus import Corpus
from secot.training.grpo_problems import Problems
from secot.training.grpo_settings import TRAINER_DEFAULTS, GrpoSettings
from secot.training.job import keep_freed_memory
from secot.training.selection import PREPARED

_STEPS = 6 if ON_GPU else 4
_WARM_UP = 2
"""The second step is the first to hold the optimizer's state, and fresh memory is slow."""
_GROUP = 8
_QUIET: Row = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "report_to": "none"}


class _LaterSteps(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self.trainer, self.ends = trainer, list[float]()
        trainer.add_callback(self)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(now())

    def run(self) -> Outcome:
        keep_freed_memory()
        self.trainer.train()
        rewards = [row["reward"] for row in self.trainer.state.log_history if "reward" in row]
        return Outcome(rewards, fmean(rewards), seconds=self.ends[-1] - self.ends[_WARM_UP - 1])


def _ours(values: Row) -> Callable[[], Outcome]:
    settings = GrpoSettings.of(values)
    return _LaterSteps(grpo_trainer.build(Problems(settings), settings.config())).run


def _theirs(model: str, folder: Path, options: Row) -> Callable[[], Outcome]:
    task, rows = Corpus.open(folder, None).task, load_rows(folder / "train.jsonl")
    worlds = [task.parse(row["problem"]) for row in rows]

    def solves(number: int, text: str) -> bool:
        return grade(task, worlds[number], text).failure is None

    vllm_defaults()  # For the environment that it sets.
    chats = [row["prompt"] for row in rows]
    settings: Row = TRAINER_DEFAULTS | options
    return _LaterSteps(stock_trainer(model, chats, solves, **settings)).run


def grpo(inputs: Inputs) -> Iterator[Case]:
    if not (model := inputs.checkpoint(*ONE_SEQUENCE)):
        return
    problems = inputs.size(2, 16)
    exam = inputs.exam(model, _STEPS * problems)
    file = inputs.fresh().with_suffix(".jsonl")
    write_rows(file, map(exam.setup.task.dump, exam.problems))
    folder = inputs.data(trace="direct", problems=file, task_options=exam.setup.origin.task_options)

    rollouts = _GROUP * problems
    in_a_pass = rollouts if ON_GPU else _GROUP
    options = _QUIET | {"max_steps": _STEPS, "shuffle_dataset": False, "bf16": trains_in_bfloat16()}
    options |= {"per_device_train_batch_size": in_a_pass, "max_completion_length": exam.max_tokens}
    options |= {"gradient_accumulation_steps": rollouts // in_a_pass, "num_generations": _GROUP}
    own = options | {"model_name_or_path": model, "dataset_name": folder}
    own |= {"output_dir": inputs.fresh(), "validation_count": 0, "no_signal_steps": 0}
    settings = GrpoSettings.of(own)
    settings.work.mkdir(parents=True)
    record = grpo_start.prepare(Problems(settings), settings.config())

    write_json(settings.work / PREPARED, record.dump())

    options["output_dir"] = str(inputs.fresh())
    ours: Side = partial(_ours, own)
    peers: dict[str, Side] = {"GRPOTrainer": partial(_theirs, model, folder, options)}
    if sides.HAS_VLLM:
        on_vllm = options | {"use_vllm": True, "vllm_max_model_length": record.longest_rollout}
        peers = {"GRPOTrainer with vLLM": partial(_theirs, model, folder, on_vllm)}
        if CAN_COMPILE:
            compiled = on_vllm | {"compiled": True}
            peers["GRPOTrainer with vLLM, compiled"] = partial(_theirs, model, folder, compiled)
        # A process can start only one vLLM cleanly, and a trainer keeps the memory that it frees.
        ours, peers = Apart(ours), {name: Apart(side) for name, side in peers.items()}
    agree = partial(rates_agree, _STEPS * rollouts)
    yield Case("rollouts per step", rollouts, 3, ours, peers, agree, exam.facts)
