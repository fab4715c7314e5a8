"""What an expert would write with transformers, vLLM and TRL. It uses none of secot."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

Chats = Sequence[Sequence[dict[str, str]]]
Generate = Callable[[Chats], list[str]]
ON_GPU = torch.cuda.is_available()


def transformers_greedy(path: str, max_tokens: int, batch_size: int) -> Generate:
    tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(path, dtype="auto" if ON_GPU else torch.float32)
    model.to("cuda" if ON_GPU else "cpu")

    def generate(chats: Chats) -> list[str]:
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        order = iter(sorted(range(len(prompts)), key=lambda n: len(prompts[n])))
        texts: dict[int, str] = {}
        while batch := list(islice(order, batch_size)):
            inputs = tokenizer.pad({"input_ids": [prompts[n] for n in batch]}, return_tensors="pt")
            outputs = model.generate(
                **inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False
            )
            replies = outputs[:, inputs["input_ids"].shape[1] :]
            texts |= zip(
                batch, tokenizer.batch_decode(replies, skip_special_tokens=True), strict=True
            )
        return [texts[n] for n in range(len(prompts))]

    return generate


def vllm_greedy(path: str, max_tokens: int, ngram: bool, arguments: dict[str, Any]) -> Generate:
    from vllm import LLM, SamplingParams

    speculation = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}
    llm = LLM(
        path,
        enable_prefix_caching=True,
        speculative_config=speculation if ngram else None,
        **arguments,
    )
    tokenizer = llm.get_tokenizer()

    def generate(chats: Chats) -> list[str]:
        llm.reset_prefix_cache()
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        options = SamplingParams(temperature=0, max_tokens=max_tokens, detokenize=False)
        results = llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False
        )
        return tokenizer.batch_decode(
            [r.outputs[0].token_ids for r in results], skip_special_tokens=True
        )

    return generate


def grpo_trainer(
    path: str, chats: Chats, solves: Callable[[int, str], bool], **options: Any
) -> Any:
    def reward(completions: Chats, number: list[int], **_: Any) -> list[float]:
        return [
            float(solves(n, reply[0]["content"]))
            for n, reply in zip(number, completions, strict=True)
        ]

    config = GRPOConfig(use_cpu=not ON_GPU, bf16=ON_GPU, gradient_checkpointing=ON_GPU, **options)
    table = Dataset.from_dict({"prompt": chats, "number": range(len(chats))})
    return GRPOTrainer(path, reward, config, train_dataset=table)


def count_tokens(tokenizer: Any, texts: Sequence[str]) -> int:
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    return sum(len(e) for at in range(0, len(texts), 1000) for e in encode(texts[at : at + 1000]))
