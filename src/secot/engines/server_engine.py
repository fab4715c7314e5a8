"""The engine for an OpenAI-compatible server with vLLM's extensions for token ids."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from secot.engines.base import Choice, Request
from secot.engines.endpoint import Endpoint
from secot.engines.vllm_protocol import Job, Places, VllmLike, next_token_options, sampling_options
from secot.errors import UserError
from secot.files import Row

_CONNECTIONS = 128
_PAUSES = (1, 2, 4, 8, 16, 32)
"""Seconds before each further try."""
_READ_SECONDS = 3600
"""A long reply waits its turn behind the others, and comes in one piece."""


class ServerEngine(VllmLike):
    name = "server"

    def __init__(self, url: str, model: str) -> None:
        self.endpoint = Endpoint(url, _CONNECTIONS, _READ_SECONDS, _PAUSES)
        self.url, served = self.endpoint.url, self.endpoint.rows("models", "data")
        # Our tokenizer, and the name in the results, must be those of the model that answers.
        names = {model, str(Path(model).resolve())}
        found = next((m for m in served if {m["id"], m.get("root")} & names), None)
        if found is None:
            raise UserError(
                f"{self.url} serves {', '.join(m['id'] for m in served)}, not {model}; "
                f"start it with --served-model-name {model}"
            )
        self.served_name, self.context = found["id"], found.get("max_model_len") or 2**31

    def _run(self, jobs: Sequence[Job]) -> list[Row]:
        fixed = {
            "model": self.served_name,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        bodies = [{**fixed, "prompt": list(ids), **options} for ids, options in jobs]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            answers = pool.map(
                lambda body: self.endpoint.rows("completions", "choices", body), bodies
            )
            return [choices[0] for choices in answers]

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        choices = self._run([(r.prompt + r.prefill, sampling_options(r)) for r in requests])
        for request, choice in zip(requests, choices, strict=True):
            tokens = choice.get("token_ids")
            if not tokens:
                raise UserError(f"{self.url} does not return token ids; use `vllm serve`")
            if tokens[-1] not in request.stop and len(tokens) < request.max_tokens:
                raise UserError(
                    f"{self.url} cut a reply off at {len(tokens)} of {request.max_tokens} tokens; "
                    "start it with --generation-config vllm"
                )
        return [choice["token_ids"] for choice in choices]

    def _prompt_logprobs(self, jobs: Sequence[Job], starts: Sequence[int]) -> Iterator[Places]:
        for choice, start in zip(self._run(jobs), starts, strict=True):
            yield [
                {int(token): entry["logprob"] for token, entry in place.items()}
                for place in choice["prompt_logprobs"][start:]
            ]

    def _next_logprobs(self, asked: Sequence[tuple[Choice, float]]) -> list[Sequence[float]]:
        if any(temperature != 1 for _, temperature in asked) and not self._applies_temperature:
            raise UserError(
                f"{self.url} reports log-probabilities at temperature 1 only; "
                "start it with --logprobs-mode processed_logprobs"
            )
        return self._ask_next(asked)

    def _ask_next(self, asked: Sequence[tuple[Choice, float]]) -> list[Sequence[float]]:
        answers = self._run([(choice.prompt, next_token_options(choice, t)) for choice, t in asked])
        return [
            [answer["logprobs"]["top_logprobs"][0][f"token_id:{token}"] for token in choice.tokens]
            for (choice, _), answer in zip(asked, answers, strict=True)
        ]

    @cached_property
    def _applies_temperature(self) -> bool:
        [cold], [hot] = self._ask_next([(Choice((1, 2), (3,)), t) for t in (0.1, 2)])
        return abs(cold - hot) > 0.1

    def close(self) -> None:
        self.endpoint.close()
