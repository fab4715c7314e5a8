"""TRL's SFTTrainer on packed rows, and the preparation of what it trains on."""

import sys
from collections.abc import Sequence
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import SFTTrainer

from secot.errors import UserError
from secot.files import Row, read_json, stable_hash, write_json
from secot.models.attention import load_model
from secot.models.codec import Codec
from secot.models.packing import Continuation, Family, Packing
from secot.models.records import read_record
from secot.models.tiny import tiny_model, token_parts
from secot.traces.format import STEP_END
from secot.training.corpus import Corpus, Encoded, TokenStore
from secot.training.muon import muon_optimizer
from secot.training.resuming import ResumingTrainer
from secot.training.sampler import StepSampler
from secot.training.selection import record_coverage
from secot.training.sft import SftSettings, codec_for, tokenize_within_limit
from secot.training.sharding import settle
from secot.training.weights import repair_rows, save_start, trainable_model, whole_models

_TOKENS, _ORDER = "tokens.bin", "order.json"
_EMPTY_ROW = Family((0, 0), [Continuation((0,), given=1)])
"""It has no target, so it adds nothing to the gradient."""


def prepare(settings: SftSettings, corpus: Corpus) -> Row:
    codec, known = codec_for(settings, corpus)
    with (settings.work / _TOKENS).open("wb") as file:
        census, limit = tokenize_within_limit(settings, corpus, codec, file)
    seed = settings.trainer_value("data_seed")
    write_json(settings.work / _ORDER, stable_hash(settings.seed if seed is None else seed) >> 1)
    if census.too_long:
        print(f"dropped {census.too_long.total():,} rows over {limit:,} tokens", file=sys.stderr)
    validation = list(islice(corpus.problems("validation"), settings.validation_count))
    coverage = record_coverage(settings, census.coverage, validation)
    start = settings.work / "start"
    if settings.from_scratch:
        parts = token_parts(corpus.task.vocabulary(), codec) if settings.tiny.factored else {}
        save_start(start, tiny_model(settings.tiny, codec), codec, parts=parts)
        base = {}
    else:
        with whole_models():
            model = load_model(settings.model_name_or_path, "auto", settings.trust_remote_code)
        save_start(start, model, codec, repair_rows(model, codec, known))
        base = read_record(settings.model_name_or_path)
    augmentations = list(corpus.card["augmentations"])
    if settings.max_blocks:
        augmentations.append(
            f"each problem is trained on at most {settings.max_blocks} of its blocks: the root, "
            "the one that finds the goal, and random others"
        )
    # Validation problems are drawn as training ones are, so a much longer reply is a loop.
    budget = {"max_new_tokens": 2 * census.longest_reply + 64}
    if corpus.form.in_blocks:
        budget["block_tokens"] = 2 * census.longest_block
        if corpus.form.search_width or corpus.card["bootstrap"]:
            del budget["max_new_tokens"]  # The decoder expands states that these traces left out.
    return {
        "method": settings.name or corpus.form.label(corpus.task),
        **{key: corpus.card[key] for key in ("task", "task_options", "format")},
        "augmentations": augmentations,
        "proposed": bool(corpus.card["bootstrap"]),
        "from_scratch": settings.from_scratch or base.get("from_scratch", False),
        **coverage,
        "examples": len(census.tokens),
        "tokens": sum(census.tokens),
        "dropped_by_size": dict(census.too_long),
        "validation_budget": budget,
    }


def position_gaps(row: Encoded, most: int, step_end: int, random: Random) -> list[tuple[int, int]]:
    """Three rows in four have a gap before the reply, and half of those one between two steps."""
    total = max(0, random.randint(-most // 3, most))
    steps = np.flatnonzero(np.equal(row.branches[0][0], step_end))[:-1].tolist()
    if len(row.branches) > 1 or not steps or random.random() < 0.5:
        return [(len(row.prompt) - 1, total)]
    inner = random.randint(0, total)
    return [
        (len(row.prompt) - 1, total - inner),
        (len(row.prompt) + random.choice(steps) + 1, inner),
    ]


def pack(families: Sequence[Family]) -> dict[str, Any]:
    packing = Packing(families)
    # The trainer counts tokens, for the loss's weight and for its logs, from these two.
    labels = torch.nn.functional.pad(packing.targets, (1, 0), value=-100)
    return {"input_ids": packing.ids, "labels": labels, "packing": packing}


class PackedSftTrainer(ResumingTrainer, SFTTrainer):
    """It computes the stock trainer's loss, without padding and without the prompt's logits."""

    muon_rate: float | None = None
    step_sampler: StepSampler | None = None

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return self.step_sampler or super()._get_train_sampler(train_dataset)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        packing = inputs["packing"].to(self.args.device)
        logprobs, _ = packing.logprobs(model, self.model.config.vocab_size)
        # Ranks average their gradients, so each scales its share of the sum back up.
        loss = -logprobs.sum() * self.accelerator.num_processes / num_items_in_batch
        if not loss.isfinite():
            raise UserError(
                f"the loss is {loss.item()} at step {self.state.global_step + 1}; lower "
                "learning_rate"
            )
        return loss

    def create_optimizer(self, model: Any = None) -> Any:
        if self.muon_rate and self.optimizer is None:
            if self.is_fsdp_enabled or self.is_deepspeed_enabled:
                raise UserError("muon_learning_rate needs whole matrices; use DDP or one process")
            self.optimizer: Any = muon_optimizer(self.model, self.muon_rate, self.args)
        return super().create_optimizer(model)


def build(settings: SftSettings, config: Any) -> PackedSftTrainer:
    store, start = TokenStore(settings.work / _TOKENS), settings.work / "start"
    lengths = [store[row].tokens for row in range(len(store))]
    early = round(settings.curriculum * len(store))
    order = [*sorted(range(early), key=lengths.__getitem__), *range(early, len(store))]
    tokenizer = Codec.load(str(start), settings.trust_remote_code).tokenizer
    step_end = tokenizer.convert_tokens_to_ids(STEP_END)
    model = trainable_model(start, settings)

    def family(number: int) -> Family:
        if number == len(store):
            return _EMPTY_ROW
        row, gaps = store[number], []
        if room := min(settings.position_gaps, model.config.max_position_embeddings - row.length):
            gaps = position_gaps(row, room, step_end, Random(stable_hash(settings.seed, number)))
        return Family(row.prompt, [Continuation(*branch) for branch in row.branches], gaps)

    table = {"row": order, "length": [lengths[number] for number in order]}
    sampler = _step_sampler(settings, config, table["length"])
    if sampler:
        table = {"row": [*order, len(store)], "length": [*table["length"], 0]}
    trainer = PackedSftTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_dict(table),
        data_collator=lambda items: pack([family(item["row"]) for item in items]),
        processing_class=tokenizer,
    )
    trainer.muon_rate, trainer.step_sampler = settings.muon_learning_rate, sampler
    settle(trainer, settings.keeps_frozen_narrow)
    return trainer


def _step_sampler(settings: SftSettings, config: Any, lengths: list[int]) -> StepSampler | None:
    strategy = config.train_sampling_strategy
    if not settings.examples_per_step and strategy != "batch_rebalance":
        return None
    # A run that 0.1.0 began has no such file, and must keep the order that it has had so far.
    order = settings.work / _ORDER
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
