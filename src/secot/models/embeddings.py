"""The rows of a model's embeddings that fine-tuning needs and pre-training did not give."""

from typing import Any

import torch

from secot.models.codec import Codec


def tables_of(model: Any) -> list[Any]:
    """The input embedding and, unless it is tied to that, the output head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head.weight is embedding.weight else [embedding, head]


@torch.no_grad()
def repair_rows(model: Any, codec: Codec, known_tokens: int) -> list[int]:
    """Give a usable row to each new token, and to each chat token that pre-training never met.

    Such a row is near zero, or a copy of its neighbours, so no hidden state could single it out.
    """
    tokenizer, old_rows = codec.tokenizer, model.get_input_embeddings().num_embeddings
    if len(tokenizer) > old_rows:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    turns = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
    added = sorted(i for i in tokenizer.added_tokens_decoder if i < known_tokens)
    in_use = sorted({*codec.prompt_ids(turns), codec.terminator}.intersection(added))
    repaired = set()
    for table in tables_of(model):
        weight = table.weight
        ordinary = weight[: known_tokens : max(1, known_tokens // 8192)].float()
        usual = ordinary.norm(dim=1).median()
        rows = list(range(known_tokens, len(tokenizer)))
        for token in in_use:
            gaps = (weight[added] - weight[token]).float().norm(dim=1)
            if weight[token].float().norm() < 0.1 * usual or (gaps < 0.02 * usual).sum() > 1:
                rows.append(token)
        noise = torch.randn(len(rows), weight.shape[1])
        weight[rows] = (ordinary.mean(0) + ordinary.std(0) * noise).to(weight.dtype)
        # Rows that only pad the table. Near zero, they would win where all true logits are far
        # below zero, as GPT-2's are.
        weight[max(old_rows, len(tokenizer)) :] += ordinary.mean(0).to(weight.dtype)
        repaired |= set(rows)
    return sorted(repaired)
