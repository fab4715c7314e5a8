"""TRL's GRPOTrainer, with rollouts from transformers or from vLLM in the same process."""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from secot.bench.peers.backends import ON_GPU, Chat, vllm_options
from secot.bench.peers.sft import compile_blocks


def grpo_trainer(
    path: str,
    chats: Sequence[Chat],
    solves: Callable[[int, str], bool],
    compiled: bool = False,
    **options: Any,
) -> Any:
    """`compiled` is for the passes of the loss, and so goes with vLLM."""

    def reward(completions: Sequence[Chat], number: list[int], **_: Any) -> list[float]:
        return [
            float(solves(n, reply[0]["content"]))
            for n, reply in zip(number, completions, strict=True)
        ]

    config = GRPOConfig(use_cpu=not ON_GPU, gradient_checkpointing=ON_GPU, **options)
    table = Dataset.from_dict({"prompt": chats, "number": range(len(chats))})
    if not config.use_vllm:
        return GRPOTrainer(path, reward, config, train_dataset=table)
    from trl.generation import vllm_generation

    # TRL passes no arguments through to its LLM.
    start = vllm_generation.LLM
    best = vllm_options(ngram=False) | {"dtype": "bfloat16" if config.bf16 else "float32"}
    with patch.object(vllm_generation, "LLM", lambda **own: start(**own | best)):
        trainer = GRPOTrainer(path, reward, config, train_dataset=table)
    if compiled:
        for model in filter(None, (trainer.model, trainer.ref_model)):
            compile_blocks(model, dynamic=True)  # No two steps have the same lengths.
    return trainer
