"""SFT as an expert would write it with TRL.

Nothing is recomputed, and a step is one micro-batch unless that does not fit. Weights are float32,
as in secot.
"""

import math
import shutil
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

ON_GPU = torch.cuda.is_available()
CAN_COMPILE = ON_GPU or bool(shutil.which("g++"))


class Way(NamedTuple):
    batching: str
    compiled: bool = False

    def __str__(self) -> str:
        return f"SFTTrainer, {self.batching}" + (", compiled" if self.compiled else "")


SORTED, PACKED, PADDING_FREE = "sorted by length", "packed", "padding-free"
WAYS = [Way(SORTED)]
if CAN_COMPILE:
    WAYS += [Way(SORTED, compiled=True)]
if ON_GPU:  # A CPU has no kernel for packed rows, so one long row costs its length squared.
    WAYS += [Way(batching, compiled=True) for batching in (PACKED, PADDING_FREE)]


def compile_blocks(model: Any, **options: Any) -> None:
    torch._dynamo.config.recompile_limit = 64
    for block in model.modules():
        if type(block).__name__ in model._no_split_modules:
            block.compile(**options)


def sft_trainer(
    path: str,
    tokenizer: Any,
    rows: list[dict[str, list[int]]],
    way: Way,
    micro_batches: int,
    **options: Any,
) -> Any:
    """`rows` hold input_ids and completion_mask. An epoch has about `micro_batches` of them."""
    lengths = [len(row["input_ids"]) for row in rows]
    size, max_length = math.ceil(len(rows) / micro_batches), None
    if way.batching == SORTED:  # The best that group_by_length could do.
        rows = sorted(rows, key=lambda row: -len(row["input_ids"]))
    if way.batching == PACKED:
        max_length = 128 * math.ceil(max(lengths) / 128)
        size = math.ceil(1.03 * sum(lengths) / max_length / micro_batches)
    config = SFTConfig(
        per_device_train_batch_size=size,
        max_length=max_length,
        packing=way.batching == PACKED,
        padding_free=way.batching == PADDING_FREE,
        train_sampling_strategy="sequential",  # So the first epoch shows every shape.
        completion_only_loss=True,
        gradient_checkpointing=False,
        use_cpu=not ON_GPU,
        **options,
    )
    torch.backends.cuda.enable_cudnn_sdp(True)
    model = AutoModelForCausalLM.from_pretrained(
        path,
        dtype=torch.float32,
        attn_implementation="flex_attention" if way.batching == PADDING_FREE else "sdpa",
    )
    if way.compiled:
        compile_blocks(model)
    return SFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
