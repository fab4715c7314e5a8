"""The transformers engine: batched decoding with shared prompts, on any device.

It never reads a checkpoint's generation config. Each request draws from its own seed, so a sample
does not depend on the batch that it ran in.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from secot.engines.base import Engine, Query, Request, Scores
from secot.engines.settings import EngineSettings
from secot.models.attention import Layout, load_model
from secot.models.codec import Ids
from secot.models.devices import has_gpu
from secot.models.packing import Continuation, Family, Packing

T = TypeVar("T")

MAX_ROWS = 256
_PASS_TOKENS = 4096
_LOGITS_AT_ONCE = 2**22
_SHORT_PREFILL = 32
_CPU_CACHE_BYTES = 2**31


class _Recording(Packing):
    """A pass over prompts that keeps their keys and values."""

    def __init__(self, prompts: Sequence[Ids], device: Any) -> None:
        super().__init__([Family((*prompt, 0), []) for prompt in prompts], device)
        self.kept: list[Tensor] = []

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        self.kept.append(torch.cat([key, value]))
        return super().attend(layer, query, key, value, scale)


class _Rows(Layout):
    """The keys and values of a batch: [layers, 2, rows, heads, slots, head size]."""

    def __init__(self, prefixes: Sequence[Tensor], room: int) -> None:
        layers, _, heads, _, size = prefixes[0].shape
        lengths = torch.tensor([prefix.shape[3] for prefix in prefixes], device=prefixes[0].device)
        self.used = int(lengths.max())
        slots = self.used + room
        self.store = prefixes[0].new_empty(layers, 2, len(prefixes), heads, slots, size)
        for row, prefix in enumerate(prefixes):
            self.store[:, :, row, :, : prefix.shape[3]] = prefix
            self.store[:, :, row, :, prefix.shape[3] : self.used] = 0
        self.visible = torch.arange(self.used, device=lengths.device) < lengths[:, None]

    def keep(self, rows: Tensor, room: int) -> None:
        old = self.store[..., : self.used, :]
        layers, _, _, heads, _, size = old.shape
        self.store = old.new_empty(layers, 2, len(rows), heads, self.used + room, size)
        for new, row in enumerate(rows.tolist()):
            self.store[:, :, new, :, : self.used] = old[:, :, row]
        self.visible = self.visible[rows]

    @property
    def room(self) -> int:
        return self.store.shape[4] - self.used

    def step(self, model: Any, ids: Tensor, real: Tensor) -> Tensor:
        """Append tokens (`real` is false on padding), and return the logits after the last."""
        positions = self.visible.sum(1, keepdim=True) + real.cumsum(1) - 1
        self.visible = torch.cat([self.visible, real], 1)
        slots = torch.arange(self.visible.shape[1], device=ids.device)
        self.mask = (self.visible[:, None] & (slots <= slots[self.used :, None]))[:, None]
        logits = self.forward(model, ids, positions.clamp(min=0), logits_to_keep=1).logits
        self.used += ids.shape[1]
        return logits[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        keys, values = self.store[layer, :, :, :, : self.used + key.shape[2]]
        keys[:, :, self.used :], values[:, :, self.used :] = key, value
        # Heads that share their keys are laid end to end, so that no key is copied.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[3])
        mask = self.mask.repeat(1, 1, query.shape[1] // key.shape[1], 1)
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return output.reshape(query.shape)


class TransformersEngine(Engine):
    name = "transformers"

    def __init__(self, model: Any, cache_bytes: int | None = None) -> None:
        """Prompts are remembered, so make a new engine after changing the model's weights."""
        self.model, self.device, config = model, model.device, model.config
        self.context = config.max_position_embeddings
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token_bytes = 2 * config.num_hidden_layers * heads * size * model.dtype.itemsize
        if cache_bytes is None:
            on_gpu = self.device.type == "cuda"
            cache_bytes = torch.cuda.mem_get_info()[0] // 5 if on_gpu else _CPU_CACHE_BYTES
        self._slots = cache_bytes // token_bytes
        self._prefixes: OrderedDict[Ids, Tensor] = OrderedDict()
        self._prefix_tokens = 0

    @classmethod
    def load(cls, model: str, settings: EngineSettings) -> Self:
        on_gpu = has_gpu()
        dtype = "float32" if settings.dtype == "auto" and not on_gpu else settings.dtype
        loaded = load_model(model, dtype, settings.trust_remote_code)
        return cls(loaded.to("cuda" if on_gpu else "cpu").eval())

    @torch.no_grad()
    def _generate(self, requests: Sequence[Request]) -> list[list[int]]:
        replies: list[list[int]] = [[] for _ in requests]
        waiting = list(range(len(requests)))
        while waiting:
            known = {i: _split(requests[i], replies[i]) for i in waiting}
            waiting.sort(key=lambda i: (len(known[i][0]), known[i][0]))
            unfinished = []
            while waiting:
                batch = [waiting.pop()]
                longest = len(known[batch[0]][0])
                # Every row pays for the longest, so a batch ends where the rows get much shorter.
                while waiting and len(batch) < min(MAX_ROWS, self._slots // (longest + 128)):
                    if len(batch) >= 16 and len(known[waiting[-1]][0]) + 64 < longest * 0.7:
                        break
                    batch.append(waiting.pop())
                rows = [(requests[i], replies[i], *known[i]) for i in batch]
                unfinished += [batch[row] for row in self._decode(*zip(*rows, strict=True))]
            waiting = unfinished
        return replies

    def _decode(
        self,
        requests: Sequence[Request],
        replies: Sequence[list[int]],
        prefixes: Sequence[Ids],
        tails: Sequence[Ids],
    ) -> list[int]:
        """Extend `replies`, and return the rows that had to wait because memory ran short."""
        width = max(map(len, tails))
        padded = torch.tensor([(-1,) * (width - len(t)) + t for t in tails], device=self.device)
        longest = max(request.max_tokens for request in requests)
        cache = _Rows(self._prefix_states(prefixes), width + min(longest, 32))
        stops = {stop: frozenset(stop) for stop in {request.stop for request in requests}}
        ends = [stops[request.stop] for request in requests]
        draws = [_draws(request) for request in requests]
        rows = list(range(len(requests)))
        running, waiting = set(rows), list[int]()
        ids, real = padded.clamp(min=0), padded >= 0
        while True:
            logits = cache.step(self.model, ids, real)
            chosen = logits.argmax(-1)
            if hot := [n for n, r in enumerate(rows) if r in running and requests[r].temperature]:
                picks = [
                    (requests[rows[n]].temperature, draws[rows[n]][len(replies[rows[n]])])
                    for n in hot
                ]
                chosen[hot] = _sample(logits[hot], logits.new_tensor(picks, dtype=torch.float64))
            for row, token in zip(rows, chosen.tolist(), strict=True):
                if row in running:
                    replies[row].append(token)
                    if token in ends[row] or len(replies[row]) >= requests[row].max_tokens:
                        running.remove(row)
            if not running:
                return waiting
            if not cache.room or len(running) <= 0.7 * len(rows):
                room = max(32, cache.used // 2)
                alive = [n for n, row in enumerate(rows) if row in running]
                fit = max(1, self._slots // (cache.used + room))
                waiting += [rows[n] for n in alive[fit:]]
                rows, chosen = [rows[n] for n in alive[:fit]], chosen[alive[:fit]]
                running = set(rows)
                cache.keep(torch.tensor(alive[:fit]), room)
            ids = chosen[:, None]
            # A finished row is padding from here on, so its position never passes the context.
            real = torch.tensor([[row in running] for row in rows], device=self.device)

    def _prefix_states(self, prefixes: Sequence[Ids]) -> list[Tensor]:
        fresh = [prefix for prefix in dict.fromkeys(prefixes) if prefix not in self._prefixes]
        for group in _passes(fresh, len):
            # An empty prefix is run as one token, for the sake of its shape.
            recording = _Recording([prefix or (0,) for prefix in group], self.device)
            recording.forward(self.model.base_model, recording.ids, recording.positions)
            states = torch.stack(recording.kept).split([s.length for s in recording.spans], 3)
            for prefix, state in zip(group, states, strict=True):
                self._prefixes[prefix] = state[..., : len(prefix), :].clone()
                self._prefix_tokens += len(prefix)
        for prefix in prefixes:
            self._prefixes.move_to_end(prefix)
        found = [self._prefixes[prefix] for prefix in prefixes]
        while self._prefix_tokens > self._slots // 2:
            self._prefix_tokens -= len(self._prefixes.popitem(last=False)[0])
        return found

    @torch.no_grad()
    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        by_prompt: dict[Ids, list[Query]] = defaultdict(list)
        for query in dict.fromkeys(queries):
            by_prompt[query.prompt].append(query)
        families = [
            part
            for alike in by_prompt.values()
            for part in _passes(alike, lambda query: len(query.continuation))
        ]
        scores = {}
        for group in _passes(
            families, lambda family: len(family[0].prompt) + sum(len(q[1]) for q in family)
        ):
            packing = Packing(
                [Family(f[0].prompt, [Continuation(q.continuation) for q in f]) for f in group],
                self.device,
            )
            flat = [query for family in group for query in family]
            lengths = [len(query.continuation) for query in flat]
            temperatures = torch.tensor(np.repeat([q.temperature for q in flat], lengths)).float()
            results = (part.split(lengths) for part in self._logprobs(packing, temperatures))
            for query, logprobs, best in zip(flat, *results, strict=True):
                scores[query] = Scores(logprobs.tolist(), best.tolist())
        return [scores[query] for query in queries]

    def _logprobs(self, packing: Packing, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        hidden = packing.forward(self.model.base_model, packing.ids, packing.positions)[0][0]
        head = self.model.get_output_embeddings()
        step = max(16, _LOGITS_AT_ONCE // self.model.config.vocab_size)
        logprobs, best = [], []
        for places, temperature in zip(
            packing.places.split(step), temperatures.split(step), strict=True
        ):
            logits = head(hidden[places]).float().div_(temperature.to(self.device)[:, None])
            best.append(logits.max(-1).indices)
            logprobs.append(logits.log_softmax(-1).gather(1, packing.targets[0, places, None]))
        return torch.cat(logprobs)[:, 0].cpu(), torch.cat(best).cpu()


def _split(request: Request, written: Sequence[int]) -> tuple[Ids, Ids]:
    """What is computed once and remembered, and the few tokens that are fed row by row."""
    tokens = (*request.prompt, *request.prefill, *written)
    short = len(tokens) - len(request.prompt) <= _SHORT_PREFILL
    cut = len(request.prompt) - 1 if short else len(tokens) - 1
    return tokens[:cut], tokens[cut:]


def _passes(items: Sequence[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    group: list[T] = []
    tokens = 0
    for item in items:
        if group and tokens + size(item) > _PASS_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(item)
        tokens += size(item)
    if group:
        yield group


def _draws(request: Request) -> Any:
    return request.temperature and np.random.default_rng(request.seed).random(request.max_tokens)


def _sample(logits: Tensor, picks: Tensor) -> Tensor:
    """Invert each row's distribution. `picks` holds its temperature and a uniform draw."""
    cumulative = (logits.float() / picks[:, :1].float()).softmax(-1).cumsum(-1, dtype=torch.float64)
    found = torch.searchsorted(cumulative, picks[:, 1:] * cumulative[:, -1:], right=True)
    return found[:, 0].clamp(max=logits.shape[1] - 1)
