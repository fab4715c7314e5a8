"""TRL's SFTTrainer on packed rows.

A micro-batch reaches the trainer as bare rows. It cuts them into passes by its plan (`passes.py`),
and counts their tokens on the host. Nothing is read back from the GPU until a step is logged or
saved, so the host prepares one step while the GPU still works on the last.
"""

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import DistributedType
from datasets import Dataset
from trl import SFTTrainer

from secot.errors import UserError, one_line
from secot.files import read_json, stable_hash
from secot.models import lean
from secot.models.attention import is_packed
from secot.models.batching import batch_of, weighted_aux_loss
from secot.models.checkpoints import START_EXTRAS, context_of, vocabulary_size
from secot.models.codec import Codec
from secot.models.devices import is_out_of_memory
from secot.models.kernel_checks import has_flash, has_head_kernel
from secot.models.packing import Continuation, Family, Packing
from secot.models.start import Start
from secot.planning.shape import GIB, Shape
from secot.planning.speed import Card
from secot.training.corpus import TokenStore
from secot.training.costs import Hardware, Lengths, Workload
from secot.training.fitting import cautious_plan, plan_passes
from secot.training.passes import Plan, cut, opening_to_share, targets_of, tokens_of
from secot.training.resuming import ResumingTrainer
from secot.training.sampler import StepSampler
from secot.training.sft_settings import SftSettings
from secot.training.sft_start import ORDER, TOKENS
from secot.training.sharding import settle
from secot.training.weights import trainable_model

_EMPTY_ROW = Family((0, 0), [Continuation((0,), given=1)])
"""It has no target, so it adds nothing to the gradient."""
_WORTH_A_MASK = 0.15
"""Without FlashAttention, sharing an opening slows attention. It must save this share of tokens."""
_SAMPLE = 200


@dataclass
class MicroBatch:
    """accelerate would search a plain list for tensors."""

    rows: Sequence[Family]


class PackedSftTrainer(ResumingTrainer, SFTTrainer):
    """It computes the stock trainer's loss, without padding and without the prompt's logits."""

    def __init__(self, start: Start, plan: Plan, sampler: StepSampler | None, **stock: Any) -> None:
        super().__init__(**stock)
        self.start, self.plan, self.step_sampler = start, plan, sampler
        self.model_accepts_loss_kwargs = True  # Our loss is already a share of the whole step's.
        self._unread_losses: list[tuple[int, torch.Tensor]] = []
        self._step_so_far: list[Sequence[Family]] = []

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self.step_sampler or super()._get_train_sampler(train_dataset)

    def _get_num_items_in_batch(self, batch_samples: Any, device: Any) -> Any:
        count = sum(targets_of(row) for inputs in batch_samples for row in inputs["batch"].rows)
        if self.args.world_size == 1:
            return count
        return self.accelerator.gather(torch.tensor(count, device=device)).sum()

    def passes(self, rows: Sequence[Family]) -> list[Any]:
        """Each is a `Packing`, unless the model cannot take one."""
        if not is_packed(self.model):
            return [batch_of(part, self.model) for part in cut(rows, self.plan)]
        flash = self.args.bf16 and has_flash(self.args.device)
        opening = opening_to_share(rows, 0 if flash else _WORTH_A_MASK)
        parts = cut(rows, self.plan, opening)
        return [Packing(part, opening=opening if len(part) > 1 else 0) for part in parts]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """A step whose compilation or memory fails starts again, by a safer plan."""
        step, rows = self.state.global_step + 1, inputs["batch"].rows
        if not self._unread_losses or self._unread_losses[-1][0] < step:
            self._step_so_far = []
        self._step_so_far.append(rows)
        due = [rows]
        while True:
            try:
                for rows in due:
                    loss = self._accumulate(model, self.passes(rows), num_items_in_batch)
            except Exception as error:  # Compiled code has no one kind of error.
                if not (self.plan.lean and (safer := self._safer_plan(rows, error))):
                    raise
                cause = f"{one_line(error):.150}"
                print(f"step {step}: {cause}. Going on with {safer}", file=sys.stderr)
                self.plan, due = safer, self._step_so_far
                model.zero_grad()
            else:
                self._unread_losses.append((step, loss))
                return loss

    def _safer_plan(self, rows: Sequence[Family], error: Exception) -> Plan | None:
        if not is_out_of_memory(error):
            return self.plan._replace(compiled=False) if self.plan.compiled else None
        longest = max(map(tokens_of, rows))
        failed = max(batch.ids.shape[1] for batch in self.passes(rows))
        if failed > longest:
            return self.plan._replace(tokens=max(longest, failed * 3 // 4))
        # On a GPU this setting is true, unless the user has said otherwise.
        may_recompute = self.args.gradient_checkpointing and not self.plan.recompute
        return self.plan._replace(recompute=True) if may_recompute else None

    def _accumulate(self, model: Any, passes: Sequence[Any], targets: Any) -> torch.Tensor:
        state = self.accelerator.gradient_state
        ends_step, losses = state.sync_gradients, []
        try:
            for batch in passes:
                # DeepSpeed updates the weights in the backward pass that it is told is the last.
                state._set_sync_gradients(ends_step and batch is passes[-1])
                inputs = {"batch": batch, "passes": len(passes)}
                losses.append(super().training_step(model, inputs, targets))
        finally:
            state._set_sync_gradients(ends_step)
        return sum(losses[1:], losses[0])

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        batch = inputs["batch"].to(self.args.device)
        if self.plan.lean:
            total = lean.summed_loss(self.model, batch, self.plan.recompute, self.plan.compiled)
        else:
            total = -batch.logprobs(model, vocabulary_size(self.model.config))[0].sum()
        # Ranks average their gradients, so each scales its share of the sum back up.
        loss = total * self.accelerator.num_processes / num_items_in_batch
        return loss + weighted_aux_loss(batch, self) / inputs["passes"]

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        control = self.control
        if control.should_log or control.should_save or control.should_training_stop:
            self._refuse_divergence()
        super()._maybe_log_save_evaluate(*arguments, **options)

    def _refuse_divergence(self) -> None:
        unread, self._unread_losses = self._unread_losses, []
        for step, loss in unread:
            if not math.isfinite(value := loss.item()):
                raise UserError(f"the loss is {value} at step {step}; lower learning_rate")

    @cached_property
    def body_parameters(self) -> int:
        return self.model.num_parameters(exclude_embeddings=True)

    def floating_point_ops(self, inputs: Any) -> int:
        """The stock trainer's estimate, for its logs."""
        return 6 * self.body_parameters * sum(map(tokens_of, inputs["batch"].rows))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self.args.include_num_input_tokens_seen != "no":
            ones = torch.ones(sum(map(tokens_of, inputs["batch"].rows)), dtype=torch.long)
            super()._track_num_input_tokens({"input_ids": ones, "attention_mask": ones})

    def create_optimizer(self, model: Any = None) -> Any:
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            self.start.refuse_sharding()
        self.optimizer: Any = self.optimizer or self.start.optimizer(self.model, self.args)
        return super().create_optimizer(model)


def build(settings: SftSettings, config: Any) -> PackedSftTrainer:
    store, start = TokenStore(settings.work / TOKENS), settings.start
    lengths = [store[row].tokens for row in range(len(store))]
    order = start.row_order(lengths)
    codec = Codec.load(str(settings.start_folder), settings.trust_remote_code)
    model = trainable_model(settings)
    context = context_of(model.config)

    def family(number: int) -> Family:
        if number == len(store):
            return _EMPTY_ROW
        prompt, branches = store[number]
        row = Family(prompt, [Continuation(*branch) for branch in branches])
        return start.training_row(row, stable_hash(settings.seed, number), codec, context)

    plan = cautious_plan(settings)
    if settings.allows_lean_passes and _has_a_gpu_to_itself(config) and is_packed(model):
        sample = [family(number) for number in range(0, len(store), -(-len(store) // _SAMPLE))]
        workload = _workload(settings, model.config, sample, len(store))
        plan = plan_passes(workload, model.config, family(lengths.index(max(lengths))))
    if plan.lean:
        print(plan, file=sys.stderr)

    table = {"row": order, "length": [lengths[number] for number in order]}
    sampler = _step_sampler(settings, config, table["length"])
    if sampler:
        table = {"row": [*order, len(store)], "length": [*table["length"], 0]}
    trainer = PackedSftTrainer(
        *(start, plan, sampler),
        model=model,
        args=config,
        train_dataset=Dataset.from_dict(table),
        data_collator=lambda items: {"batch": MicroBatch([family(item["row"]) for item in items])},
        processing_class=codec.tokenizer,
    )
    settle(trainer, settings.keeps_frozen_narrow)
    return trainer


def _has_a_gpu_to_itself(config: Any) -> bool:
    alone = config.distributed_state.distributed_type == DistributedType.NO
    return alone and config.bf16 and has_flash(config.device) and has_head_kernel(config.device)


def _workload(settings: SftSettings, config: Any, sample: Sequence[Family], count: int) -> Workload:
    """On what is free of this GPU."""
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    card = Card((free - torch.cuda.memory_allocated()) / GIB)
    prompt = fmean(len(row.prompt) for row in sample)
    replies = [max(1, tokens_of(row) - prompt) for row in sample]
    lengths = Lengths(prompt, replies, any(len(row.branches) > 1 for row in sample))
    shape = Shape.of(copy.deepcopy(config), settings.trust_remote_code)
    new_rows = bool(read_json(settings.start_folder / START_EXTRAS)["new_rows"])
    return Workload(settings, Hardware(card=card), shape, count, lengths, new_rows)


def _step_sampler(settings: SftSettings, config: Any, lengths: list[int]) -> StepSampler | None:
    strategy = config.train_sampling_strategy
    if not settings.examples_per_step and strategy != "batch_rebalance":
        return None
    # A run that 0.1.0 began has no such file, and must keep the order that it has had so far.
    order = settings.work / ORDER
    seed = read_json(order) if order.exists() else 42
    processes = config.world_size
    return StepSampler(
        lengths,
        settings.batches(processes),
        processes,
        config.process_index,
        None if strategy == "sequential" else seed,
        config.dataloader_drop_last,
    )
