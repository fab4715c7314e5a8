"""Sampling and scoring with vLLM or with transformers, for the peers' scripts."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

ON_GPU = torch.cuda.is_available()

Chat = Sequence[dict[str, str]]
Tokens = list[int]


class Sampling(NamedTuple):
    temperature: float = 0
    stop: Sequence[int] = ()
    """Tokens that end a reply, besides the model's own."""
    with_logprob: bool = False


class Ask(NamedTuple):
    prompt: Tokens
    max_tokens: int
    samples: int = 1


class Reply(NamedTuple):
    ids: Tokens
    logprob: float | None
    """At temperature 1, if it was asked for."""


class Backend(ABC):
    def __init__(self, path: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(path, padding_side="left")
        ends = GenerationConfig.from_pretrained(path).eos_token_id
        self.ends: Tokens = [ends] if isinstance(ends, int) else ends

    def prompts(self, chats: Sequence[Chat]) -> list[Tokens]:
        return self.tokenizer.apply_chat_template(
            list(chats), add_generation_prompt=True, return_dict=False
        )

    def encode(self, text: str) -> Tokens:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids: Tokens) -> str:
        ids = ids[:-1] if ids and ids[-1] in self.ends else ids
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)

    def forget(self) -> None:  # noqa: B027
        """Nothing that one turn computed may serve the next."""

    @abstractmethod
    def generate(self, asks: Sequence[Ask], sampling: Sampling) -> list[list[Reply]]: ...

    @abstractmethod
    def score(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        """The log-probability of each continuation after its prompt."""

    @abstractmethod
    def next_logprobs(self, prompts: Sequence[Tokens], tokens: Tokens) -> list[list[float]]: ...


def vllm_options(ngram: bool) -> dict[str, Any]:
    """vLLM compiles the model unasked."""
    options: dict[str, Any] = {"enable_prefix_caching": True, "generation_config": "vllm"}
    if ngram:
        lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 4, **lookup}
    if not ON_GPU:
        # Its ahead-of-time cache does not load on a CPU, and keeps torch's own from serving.
        os.environ.setdefault("VLLM_USE_AOT_COMPILE", "0")
        # Only whole blocks are shared, and by default a CPU's hold 128 tokens.
        options |= {"block_size": 32, "kv_cache_memory_bytes": 2**30}
    return options


class Vllm(Backend):
    def __init__(self, path: str, ngram: bool, **options: Any) -> None:
        # n-gram lookups run on numba, which through OpenMP would change torch's number of threads.
        os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
        os.environ.setdefault("NUMBA_NUM_THREADS", "1")
        from vllm import LLM

        super().__init__(path)
        dtype = "auto" if ON_GPU else "float32"
        self.llm = LLM(path, dtype=dtype, **vllm_options(ngram), **options)

    def forget(self) -> None:
        self.llm.reset_prefix_cache()

    def _run(self, jobs: Sequence[tuple[Tokens, dict[str, Any]]]) -> list[Any]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": ids} for ids, _ in jobs]
        settings = [SamplingParams(detokenize=False, **options) for _, options in jobs]
        return self.llm.generate(prompts, settings, use_tqdm=False) if jobs else []

    def generate(self, asks: Sequence[Ask], sampling: Sampling) -> list[list[Reply]]:
        options = {
            "temperature": sampling.temperature,
            "stop_token_ids": [*sampling.stop, *self.ends],
            "logprobs": 0 if sampling.with_logprob else None,
        }
        jobs = [(a.prompt, options | {"max_tokens": a.max_tokens, "n": a.samples}) for a in asks]
        return [
            [Reply(list(output.token_ids), output.cumulative_logprob) for output in result.outputs]
            for result in self._run(jobs)
        ]

    def score(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        options = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        results = self._run([(prompt + rest, options) for prompt, rest in pairs])
        return [
            sum(result.prompt_logprobs[at][token].logprob for at, token in enumerate(rest, len(p)))
            for (p, rest), result in zip(pairs, results, strict=True)
        ]

    def next_logprobs(self, prompts: Sequence[Tokens], tokens: Tokens) -> list[list[float]]:
        options = {"max_tokens": 1, "temperature": 0}
        wanted = {"logprobs": len(tokens), "logprob_token_ids": tokens}
        results = self._run([(prompt, options | wanted) for prompt in prompts])
        return [[result.outputs[0].logprobs[0][t].logprob for t in tokens] for result in results]


class Transformers(Backend):
    """Batches hold rows of like length."""

    def __init__(self, path: str, batch_size: int) -> None:
        super().__init__(path)
        self.batch_size = batch_size
        model = AutoModelForCausalLM.from_pretrained(path, dtype="auto" if ON_GPU else "float32")
        self.model = model.to("cuda" if ON_GPU else "cpu")

    def _batches(self, rows: Sequence[Tokens]) -> Iterator[tuple[list[int], Any]]:
        order = sorted(range(len(rows)), key=lambda number: len(rows[number]))
        for at in range(0, len(order), self.batch_size):
            numbers = order[at : at + self.batch_size]
            ids = {"input_ids": [rows[number] for number in numbers]}
            yield numbers, self.tokenizer.pad(ids, return_tensors="pt").to(self.model.device)

    def generate(self, asks: Sequence[Ask], sampling: Sampling) -> list[list[Reply]]:
        rows = [ask for ask in asks for _ in range(ask.samples)]
        stop = [*sampling.stop, *self.ends]
        drawing = {"do_sample": True, "temperature": sampling.temperature, "top_k": 0}
        replies: dict[int, Reply] = {}
        for numbers, inputs in self._batches([row.prompt for row in rows]):
            output = self.model.generate(
                **inputs,
                **(drawing if sampling.temperature else {"do_sample": False}),
                max_new_tokens=max(rows[number].max_tokens for number in numbers),
                eos_token_id=stop,
                output_logits=sampling.with_logprob,
                return_dict_in_generate=True,
            )
            written = output.sequences[:, inputs["input_ids"].shape[1] :]
            logprobs = output.logits and _logprobs_of(torch.stack(output.logits, 1), written)
            for row, (number, ids) in enumerate(zip(numbers, written.tolist(), strict=True)):
                end = next((n for n, token in enumerate(ids, 1) if token in stop), len(ids))
                end = min(end, rows[number].max_tokens)
                replies[number] = Reply(ids[:end], sum(logprobs[row][:end]) if logprobs else None)
        in_order = (replies[number] for number in range(len(rows)))
        return [[next(in_order) for _ in range(ask.samples)] for ask in asks]

    @torch.no_grad()
    def _last_logits(self, inputs: Any, places: int) -> Any:
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        options = {"position_ids": positions, "logits_to_keep": places, "use_cache": False}
        return self.model(**inputs, **options).logits

    def score(self, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
        scores = [0.0] * len(pairs)
        for numbers, inputs in self._batches([prompt + rest for prompt, rest in pairs]):
            width = max(len(pairs[number][1]) for number in numbers)
            logits = self._last_logits(inputs, width + 1)[:, :-1]
            found = _logprobs_of(logits, inputs["input_ids"][:, -width:])
            for number, logprobs in zip(numbers, found, strict=True):
                scores[number] = sum(logprobs[-len(pairs[number][1]) :])
        return scores

    def next_logprobs(self, prompts: Sequence[Tokens], tokens: Tokens) -> list[list[float]]:
        found: dict[int, list[float]] = {}
        for numbers, inputs in self._batches(prompts):
            logprobs = self._last_logits(inputs, 1)[:, 0].float().log_softmax(-1)
            found |= zip(numbers, logprobs[:, tokens].tolist(), strict=True)
        return [found[number] for number in range(len(prompts))]


def _logprobs_of(logits: Any, ids: Any) -> list[list[float]]:
    return logits.float().log_softmax(-1).gather(2, ids[..., None])[..., 0].tolist()
