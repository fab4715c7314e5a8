"""TRL's SFTTrainer on packed rows, and the preparation of what it trains on."""

import sys
from collections.abc import Sequence
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoConfig
from trl import SFTTrainer

from secot.errors import UserError
from secot.files import Row, stable_hash
from secot.models.attention import load_model
from secot.models.codec import Codec
from secot.models.packing import Continuation, Family, Packing
from secot.models.records import read_record
from secot.models.tiny import tiny_model, token_parts
from secot.traces.format import STEP_END
from secot.training.corpus import Corpus, Encoded, TokenStore, tokenize
from secot.training.muon import muon_optimizer
from secot.training.selection import record_coverage
from secot.training.sft import SftSettings, codec_for, refuse_too_long
from secot.training.weights import repair_rows, save_start, trainable_model

_TOKENS = "tokens.bin"


def length_limit(settings: SftSettings) -> int:
    if settings.from_scratch:
        return min(settings.max_length, settings.tiny.max_position_embeddings)
    name, trust = settings.model_name_or_path, settings.trust_remote_code
    context = AutoConfig.from_pretrained(name, trust_remote_code=trust).max_position_embeddings
    return min(settings.max_length, context)


def prepare(settings: SftSettings, corpus: Corpus) -> Row:
    codec, known = codec_for(settings, corpus)
    limit = length_limit(settings)
    with (settings.work / _TOKENS).open("wb") as file:
        census = tokenize(corpus, codec, limit, file)
    refuse_too_long(settings, census, limit)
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
        model = load_model(settings.model_name_or_path, "auto", settings.trust_remote_code)
        save_start(start, model, codec, repair_rows(model, codec, known))
        base = read_record(settings.model_name_or_path)
    return {
        "method": settings.name or corpus.form.label(corpus.task),
        **{key: corpus.card[key] for key in ("task", "task_options", "format", "augmentations")},
        "proposed": bool(corpus.card["bootstrap"]),
        "from_scratch": settings.from_scratch or base.get("from_scratch", False),
        **coverage,
        "examples": len(census.tokens),
        "tokens": sum(census.tokens),
        "dropped_by_size": dict(census.too_long),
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


class PackedSftTrainer(SFTTrainer):
    """It computes the stock trainer's loss, without padding and without the prompt's logits."""

    muon_rate: float | None = None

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

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """Checkpoints for resuming need none."""


def build(settings: SftSettings, config: Any) -> PackedSftTrainer:
    store, start = TokenStore(settings.work / _TOKENS), settings.work / "start"
    lengths = [store[row].tokens for row in range(len(store))]
    early = round(settings.curriculum * len(store))
    order = [*sorted(range(early), key=lengths.__getitem__), *range(early, len(store))]
    tokenizer = Codec.load(str(start), settings.trust_remote_code).tokenizer
    step_end = tokenizer.convert_tokens_to_ids(STEP_END)
    model = trainable_model(start, settings)

    def family(number: int) -> Family:
        row, gaps = store[number], []
        if room := min(settings.position_gaps, model.config.max_position_embeddings - row.length):
            gaps = position_gaps(row, room, step_end, Random(stable_hash(settings.seed, number)))
        return Family(row.prompt, [Continuation(*branch) for branch in row.branches], gaps)

    trainer = PackedSftTrainer(
        model=model,
        args=config,
        train_dataset=Dataset.from_dict({"row": order, "length": [lengths[n] for n in order]}),
        data_collator=lambda items: pack([family(item["row"]) for item in items]),
        processing_class=tokenizer,
    )
    trainer.muon_rate = settings.muon_learning_rate
    return trainer
