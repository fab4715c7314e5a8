"""TRL's SFTTrainer on packed rows."""

from typing import Any

import torch
from datasets import Dataset
from trl import SFTTrainer

from secot.errors import UserError
from secot.files import read_json, stable_hash
from secot.models.batching import batch_of
from secot.models.checkpoints import context_of, vocabulary_size
from secot.models.codec import Codec
from secot.models.packing import Continuation, Family, Packing
from secot.models.start import Start
from secot.training.corpus import TokenStore
from secot.training.resuming import ResumingTrainer
from secot.training.sampler import StepSampler
from secot.training.sft_settings import SftSettings
from secot.training.sft_start import ORDER, TOKENS
from secot.training.sharding import settle
from secot.training.weights import trainable_model

_EMPTY_ROW = Family((0, 0), [Continuation((0,), given=1)])
"""It has no target, so it adds nothing to the gradient."""


def pack(packing: Packing) -> dict[str, Any]:
    # The trainer counts tokens, for the loss's weight and for its logs, from these two.
    labels = torch.nn.functional.pad(packing.targets, (1, 0), value=-100)
    return {"input_ids": packing.ids, "labels": labels, "packing": packing}


class PackedSftTrainer(ResumingTrainer, SFTTrainer):
    """It computes the stock trainer's loss, without padding and without the prompt's logits."""

    start: Start
    step_sampler: StepSampler | None = None

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self.step_sampler or super()._get_train_sampler(train_dataset)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        packing = inputs["packing"].to(self.args.device)
        logprobs, _ = packing.logprobs(model, vocabulary_size(self.model.config))
        # Ranks average their gradients, so each scales its share of the sum back up.
        loss = -logprobs.sum() * self.accelerator.num_processes / num_items_in_batch
        if not loss.isfinite():
            raise UserError(
                f"the loss is {loss.item()} at step {self.state.global_step + 1}; lower "
                "learning_rate"
            )
        return loss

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

    table = {"row": order, "length": [lengths[number] for number in order]}
    sampler = _step_sampler(settings, config, table["length"])
    if sampler:
        table = {"row": [*order, len(store)], "length": [*table["length"], 0]}
    trainer = PackedSftTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_dict(table),
        data_collator=lambda items: pack(batch_of([family(item["row"]) for item in items], model)),
        processing_class=codec.tokenizer,
    )
    trainer.start, trainer.step_sampler = start, sampler
    settle(trainer, settings.keeps_frozen_narrow)
    return trainer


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
