"""A model's way through training: prepared once, wrapped by each rank, and unwrapped for export."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import GenerationConfig
from transformers.integrations import deepspeed
from transformers.utils import logging

from secot.errors import UserError, one_line
from secot.files import read_json, write_json
from secot.models.attention import load_model
from secot.models.codec import Codec
from secot.training.settings import TrainingSettings

_EXTRAS = "secot_start.json"


def whole_models() -> AbstractContextManager[Any]:
    """Under ZeRO-3, transformers would shard a model as it loads, which takes every rank."""
    return patch.object(deepspeed, "_hf_deepspeed_config_weak_ref", None)


def _tables(model: Any) -> list[Any]:
    """The input embedding and, unless it is tied to that, the output head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return [embedding] if head.weight is embedding.weight else [embedding, head]


@torch.no_grad()
def repair_rows(model: Any, codec: Codec, known_tokens: int) -> list[int]:
    """Give a usable row to each new token, and to each chat token that pre-training never met.

    Such a row is near zero, or a copy of its neighbours, so no hidden state could single it out.
    """
    tokenizer = codec.tokenizer
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
    turns = [{"role": role, "content": "."} for role in ("user", "assistant", "user")]
    added = sorted(i for i in tokenizer.added_tokens_decoder if i < known_tokens)
    in_use = sorted({*codec.prompt_ids(turns), codec.terminator}.intersection(added))
    repaired = set()
    for table in _tables(model):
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
        repaired |= set(rows)
    return sorted(repaired)


def save_start(
    folder: Path,
    model: Any,
    codec: Codec,
    new_rows: Sequence[int] = (),
    parts: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """The checkpoint that every rank, the reference model and colocated vLLM all begin from."""
    model.config.eos_token_id = codec.terminator
    model.config.pad_token_id = None  # Or the embedding would freeze that token's row.
    # A base model's own sampling defaults, and its length cap, do not carry over.
    model.generation_config = GenerationConfig(
        eos_token_id=list(codec.stop_ids), pad_token_id=codec.tokenizer.pad_token_id
    )
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    codec.tokenizer.save_pretrained(folder)
    ids = {codec.encode(token)[0]: names for token, names in (parts or {}).items()}
    write_json(folder / _EXTRAS, {"new_rows": list(new_rows), "parts": list(ids.items())})


class Factored(nn.Module):
    """An embedding table in which each row is a sum of parts, such as a cell's x and y."""

    def __init__(self, parts: Mapping[int, Sequence[str]], rows: int) -> None:
        super().__init__()
        numbers: dict[object, int] = {}
        bags = [
            [numbers.setdefault(part, len(numbers)) for part in parts.get(row, [row])]
            for row in range(rows)
        ]
        self.parts = len(numbers)
        self.shared = [number for part, number in numbers.items() if isinstance(part, str)]
        self.members = torch.tensor([part for bag in bags for part in bag])
        self.owners = torch.tensor([row for row, bag in enumerate(bags) for _ in bag])
        self.rows = rows

    def forward(self, parts: Tensor) -> Tensor:
        self.members, self.owners = self.members.to(parts.device), self.owners.to(parts.device)
        table = parts.new_zeros(self.rows, parts.shape[1])
        return table.index_add(0, self.owners, parts.index_select(0, self.members))

    def right_inverse(self, table: Tensor) -> Tensor:
        """Only ever given a fresh, random table, whose first rows serve as random parts."""
        parts = table[: self.parts].clone()
        if len(self.shared) <= parts.shape[1]:  # Orthogonal parts cannot be confused by chance.
            basis = torch.linalg.qr(parts[self.shared].T).Q.T
            parts[self.shared] = basis * parts.norm(dim=1).mean()
        return parts


def trainable_model(start: Path, settings: TrainingSettings) -> Any:
    """Its base weights are still in the file's type: see `sharding.settle`."""
    extras = read_json(start / _EXTRAS)
    dtype = "bfloat16" if settings.keeps_frozen_narrow else "auto"
    model = load_model(str(start), dtype, settings.trust_remote_code)
    for table in _tables(model) if extras["parts"] else ():
        factored = Factored(dict(extras["parts"]), len(table.weight))
        parametrize.register_parametrization(table, "weight", factored)
    model.config.pad_token_id = model.generation_config.pad_token_id
    return with_adapters(model, settings, bool(extras["new_rows"])) if settings.use_peft else model


def with_adapters(model: Any, settings: TrainingSettings, new_rows: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    with_tables = settings.lora_embeddings and new_rows
    names = {module: name for name, module in model.named_modules()}
    tables = [model.get_input_embeddings(), model.get_output_embeddings()]
    targets = settings.lora_target_modules
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha,
        lora_dropout=settings.lora_dropout,
        target_modules="all-linear" if targets == ["all-linear"] else targets,
        modules_to_save=[names[t].rpartition(".")[2] for t in tables] if with_tables else None,
        ensure_weight_tying=with_tables and len(_tables(model)) == 1,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"lora_target_modules: {one_line(error)}") from None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def export(start: Path, snapshot: Path, settings: TrainingSettings, dtype: str, out: Path) -> None:
    """Write an ordinary checkpoint: adapters merged, embeddings folded, no wrapper's names."""
    with whole_models():
        model = trainable_model(start, settings.model_copy(update={"frozen_dtype": "float32"}))
    state = torch.load(snapshot, mmap=True)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if missing := trained - state.keys():
        raise RuntimeError(f"the snapshot {snapshot} lacks {min(missing)}")
    if settings.use_peft:
        model.float()
    for name in trained:  # Not a copy, since several ranks of one node export at once.
        model.get_parameter(name).data = state[name]
    if settings.use_peft:
        model = model.merge_and_unload()
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if parametrize.is_parametrized(table):
            weight = table.weight.detach()
            parametrize.remove_parametrizations(table, "weight")
            table.weight = nn.Parameter(weight)
    model.config.update({"use_cache": True, "pad_token_id": None})
    model.to(getattr(torch, dtype)).save_pretrained(out)
    Codec.load(str(start), settings.trust_remote_code).tokenizer.save_pretrained(out)
