"""The benchmark of SFT: an epoch of our trainer against an epoch of TRL's, on the same tokens.

Each side takes two epochs, and the second is timed. The first compiles, and fills the allocator.
The learning rate is 0, so both must come to the same summed loss however they batch the rows.
"""

import gc
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TrainerCallback, set_seed

from secot.bench.clock import now
from secot.bench.fine_tuning import trains_in_bfloat16
from secot.bench.inputs import Inputs, model_facts
from secot.bench.peers import sft as peer
from secot.bench.peers.sft import ON_GPU, Way
from secot.bench.timing import Case, Outcome
from secot.files import Row
from secot.models.attention import supported_config
from secot.models.codec import Codec
from secot.models.packing import Packing
from secot.planning.speed import pass_flops
from secot.training import sft_start, sft_trainer
from secot.training.corpus import Corpus, TokenStore
from secot.training.job import keep_freed_memory
from secot.training.sft import SftSettings

_EXAMPLES_PER_STEP = 16 if ON_GPU else 4
_WORLDS = {} if ON_GPU else {"train_size": 5}
_CPU_PASS_TOKENS = 2048
"""A CPU does not say when memory runs out, and gains nothing from a larger pass."""
_OPTIONS: Row = {"num_train_epochs": 2, "learning_rate": 0, "logging_steps": 10}
_OPTIONS |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
_OPTIONS |= {"bf16": trains_in_bfloat16(), "logging_nan_inf_filter": False}


class _SecondEpoch(TrainerCallback):
    """It times that epoch and sums its loss, and waits for the GPU only at both ends."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.stock_step = trainer, trainer.training_step
        self.loss: Any = 0
        trainer.training_step = self.training_step
        trainer.add_callback(self)

    def training_step(self, model: Any, inputs: Any, targets: Any) -> Any:
        loss = self.stock_step(model, inputs, targets)
        self.loss = self.loss + loss * targets
        return loss

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.loss = 0
        self.start = now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self.start

    def run(self) -> Outcome:
        keep_freed_memory()
        self.trainer.train()
        return Outcome(float(self.loss), seconds=self.seconds)


class _Sides:
    """Both trainers, for one trace format."""

    def __init__(self, inputs: Inputs, model: str, trace: str, steps: int) -> None:
        self.steps, self.out = steps, inputs.fresh()
        folder = inputs.data(trace=trace, count=steps * _EXAMPLES_PER_STEP, task_options=_WORLDS)
        own: Row = {"model_name_or_path": model, "dataset_name": folder, "output_dir": self.out}
        own |= {"examples_per_step": _EXAMPLES_PER_STEP, "train_sampling_strategy": "sequential"}
        # A planned run of real length would compile unasked.
        planned = {"plan_passes": True, "compile_blocks": True}
        own |= planned if ON_GPU else {"per_device_train_batch_size": _EXAMPLES_PER_STEP}
        self.settings = SftSettings.of(_OPTIONS | own | {"validation_count": 0})
        self.settings.work.mkdir(parents=True)
        sft_start.prepare(self.settings, Corpus.open(folder, None))
        self.tokenizer = Codec.load(str(self.settings.start_folder)).tokenizer
        self.accumulation: dict[Way, int] = {}
        self.facts: Row = {}

    def ours(self) -> Callable[[], Outcome]:
        trainer = sft_trainer.build(self.settings, self.settings.config())
        self.facts["our_flops"] = _flops_of_an_epoch(trainer)
        return _SecondEpoch(trainer).run

    def peer(self, way: Way) -> Callable[[], Outcome]:
        return partial(self._peer_that_fits, way)

    def _peer_that_fits(self, way: Way) -> Outcome:
        while True:
            accumulation = self.accumulation.setdefault(way, 1)
            try:
                return _SecondEpoch(self._peer(way, accumulation)).run()
            except torch.OutOfMemoryError:
                if accumulation >= _EXAMPLES_PER_STEP:
                    raise
            self.accumulation[way] *= 2
            gc.collect()
            torch.cuda.reset_peak_memory_stats()

    def _peer(self, way: Way, accumulation: int) -> Any:
        """It needs a row for each block of a tree, and takes as many steps as we do."""
        store = TokenStore(self.settings.work / sft_start.TOKENS)
        rows = [
            {
                "input_ids": [*map(int, prompt), *map(int, ids)],
                "completion_mask": [0] * (len(prompt) + given) + [1] * (len(ids) - given),
            }
            for prompt, branches in map(store.__getitem__, range(len(store)))
            for ids, given in branches
        ]
        if not ON_GPU:
            tokens = sum(len(row["input_ids"]) for row in rows)
            accumulation = math.ceil(tokens / self.steps / _CPU_PASS_TOKENS)
        return peer.sft_trainer(
            *(str(self.settings.start_folder), self.tokenizer, rows, way),
            micro_batches=self.steps * accumulation,
            gradient_accumulation_steps=accumulation,
            output_dir=str(self.out / "peer"),
            **_OPTIONS,
        )


def _flops_of_an_epoch(trainer: Any) -> int | None:
    """Only what our passes need. Rows that share an opening count it once."""
    config, total = trainer.model.config, 0
    for inputs in trainer.get_train_dataloader():
        for batch in trainer.passes(inputs["batch"].rows):
            if not isinstance(batch, Packing):
                return None
            counts = batch.ids.shape[1], len(batch.places), batch.pairs
            total += pass_flops(config, trainer.body_parameters, *counts)
    return total


def _with_random_weights(model: str, out: Path) -> str:
    set_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(supported_config(model)).save_pretrained(out)
    Codec.load(model).tokenizer.save_pretrained(out)
    return str(out)


def _same_loss(ours: Outcome, theirs: Outcome) -> bool:
    """In bfloat16, either side's loss of a hundred tokens is 0.1 to 0.2% from the exact one."""
    return math.isclose(ours.found, theirs.found, rel_tol=5e-3 if _OPTIONS["bf16"] else 1e-3)


def sft(inputs: Inputs) -> Iterator[Case]:
    model, facts = inputs.base, model_facts(inputs.base)
    if inputs.settings.random_weights:
        model, facts["pretrained"] = _with_random_weights(model, inputs.fresh()), False
    for trace in ("direct", "cot", "se-cot", "se-cot-tree"):
        is_tree = trace == "se-cot-tree"
        examples = inputs.size(4, 48) if is_tree else inputs.size(8, 192)
        sides = _Sides(inputs, model, trace, math.ceil(examples / _EXAMPLES_PER_STEP))
        sides.facts |= facts
        peers = {str(way): partial(sides.peer, way) for way in peer.WAYS}
        size = sides.steps * _EXAMPLES_PER_STEP
        yield Case(trace, size, 4 if is_tree else 2, sides.ours, peers, _same_loss, sides.facts)
