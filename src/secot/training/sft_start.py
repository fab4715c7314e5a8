"""What SFT needs before its first step: the tokenized rows, and the starting weights."""

import sys
from itertools import chain, islice
from typing import IO

from secot.errors import UserError
from secot.files import stable_hash, write_json
from secot.models.checkpoints import context_of
from secot.models.codec import Codec
from secot.records.checkpoint import Checkpoint
from secot.training.corpus import Corpus, TokenCounts, tokenize
from secot.training.lineage import begin_checkpoint, spells_out
from secot.training.sft_settings import SftSettings
from secot.training.validation import refuse_unsuited_validation

TOKENS, ORDER = "tokens.bin", "order.json"


def prepare(settings: SftSettings, corpus: Corpus) -> Checkpoint:
    refuse_unsuited_validation(settings, corpus.origin, corpus.task)
    codec, known = settings.start.codec(corpus.task, corpus.texts())
    with (settings.work / TOKENS).open("wb") as file:
        counts, limit = tokenize_within_limit(settings, corpus, codec, file)
    seed = settings.trainer_value("data_seed")
    write_json(settings.work / ORDER, stable_hash(settings.seed if seed is None else seed) >> 1)
    if counts.too_long:
        print(f"dropped {counts.too_long.total():,} rows over {limit:,} tokens", file=sys.stderr)
    validation = list(islice(corpus.problems("validation"), settings.validation_count))
    settings.start.save(settings.start_folder, corpus.task, codec, known)
    augmentations = [*corpus.origin.augmentations, *settings.start.augmentations()]
    if settings.max_blocks:
        augmentations.append(
            f"each problem is trained on at most {settings.max_blocks} of its blocks: the root, "
            "the one that finds the goal, and random others"
        )
    origin = corpus.origin.but(augmentations=augmentations)
    method = settings.name or origin.traces or corpus.trace_format.label(corpus.task)
    checkpoint = begin_checkpoint(settings, method, origin, counts.coverage, validation)
    problems = chain(corpus.problems("train"), validation)
    if not origin.round:  # How many of its own rows a model has is a result, and not a setting.
        rows = corpus.card.splits["train"].count
        checkpoint = checkpoint.but(recipe=f"{stable_hash(checkpoint.recipe, rows):x}")
    return checkpoint.but(
        examples=len(counts.tokens),
        tokens=sum(counts.tokens),
        dropped_by_size=dict(counts.too_long),
        spells_out=spells_out(checkpoint, corpus.task, problems, codec),
        validation_budget=_validation_budget(corpus, counts),
    )


def _validation_budget(corpus: Corpus, counts: TokenCounts) -> dict[str, int]:
    """Validation problems are drawn as training ones are, so a much longer reply is a loop."""
    budget = {"max_new_tokens": 2 * counts.longest_reply + 64}
    if corpus.trace_format.tree_mode:
        budget["block_tokens"] = 2 * counts.longest_block
        if corpus.trace_format.search_width or corpus.origin.proposed:
            del budget["max_new_tokens"]  # The decoder expands states that these traces left out.
    return budget


def tokenize_within_limit(
    settings: SftSettings, corpus: Corpus, codec: Codec, file: IO[bytes] | None = None
) -> tuple[TokenCounts, int]:
    """Also the most tokens that a row may have."""
    if settings.max_blocks and not corpus.trace_format.tree_mode:
        raise UserError(
            f"max_blocks is for tree mode, and the data set is {corpus.trace_format.trace}"
        )
    limit = min(settings.max_length, context_of(settings.start.config(codec)))
    counts = tokenize(corpus, codec, limit, file, settings.max_blocks)
    _refuse_too_long(settings, counts, limit)
    return counts, limit


def _refuse_too_long(settings: SftSettings, counts: TokenCounts, limit: int) -> None:
    if counts.too_long and (settings.too_long == "refuse" or not counts.tokens):
        cause = "max_length" if limit == settings.max_length else "the model's context"
        raise UserError(
            f"{counts.first_too_long}, over {cause} of {limit:,}; {counts.too_long.total():,} "
            f"rows are too long, up to {counts.longest:,}. Raise the limit, or set too_long: drop"
        )
