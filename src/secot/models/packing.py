"""Many examples in one row, with no padding, and each prompt computed once.

A family is a prompt with the branches that continue it: one completion, the blocks of a tree-mode
trace, the rollouts of a GRPO group, or the texts to be scored. Each branch sees its prompt and
itself, at the positions that it would have alone.

    row:        p1 p2 | p3 a1 a2 | p3 b1 | q1 q2 c1 c2
    position:   0  1    2  3  4    2  3    0  1  2  3
    target:     -  -    a1 a2 a3   b1 b2   -  c1 c2 c3

Families may also share an opening, such as the rules of a task. On a GPU, one call of
FlashAttention takes the whole row: see `flash.py`. Otherwise each span has a call of its own.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from secot.models import flash
from secot.models.attention import Layout
from secot.models.kernel_checks import has_flash

IGNORED = -100
SMALL_VOCABULARY = 8192
_LOGITS_AT_ONCE = 2**27
_SHORT_KEYS = 2048
_LARGE_SCORE = 32
"""Beyond it, rounding a score to bfloat16 can change its weight by a tenth or more."""
_GPU_BUNDLE_TOKENS, _CPU_BUNDLE_TOKENS = 2048, 160
_MOST_COPIES = 32
"""Keys for each token, in a call of FlashAttention. Beyond it, bundles take less memory."""


class Continuation(NamedTuple):
    ids: Any
    given: int = 0
    """Leading tokens that are written for the model, and so are not targets."""


class Family(NamedTuple):
    prompt: Any
    branches: Sequence[Continuation]
    gaps: Sequence[tuple[int, int]] = ()
    """Pairs of a position and how far it and all later ones are moved on."""


class _Span(NamedTuple):
    """A stretch of the row: an opening, a prompt, or a bundle of branches."""

    length: int
    shared: Sequence[int] = ()
    """The earlier spans that all its tokens see."""
    lengths: Sequence[int] = ()
    """Of the branches, if it is a bundle."""


def common_opening(families: Sequence[Family]) -> int:
    """How many tokens every prompt begins with, at the same positions and without a target."""
    most = min(min([len(f.prompt) - 1, *(place for place, _ in f.gaps)]) for f in families)
    starts = np.array([family.prompt[:most] for family in families])
    differs = (starts != starts[0]).any(0)
    return int(differs.argmax()) if differs.any() else most


class Packing(Layout):
    def __init__(
        self,
        families: Sequence[Family],
        device: Any = "cpu",
        like_gpu: bool = False,
        opening: int = 0,
    ) -> None:
        """The first `opening` tokens, which all prompts must have in common, stand only once.

        `like_gpu` takes a GPU's path on any device, for a rehearsal.
        """
        self.like_gpu, self.for_gpu = like_gpu, like_gpu or torch.cuda.is_available()
        self.spans = [_Span(opening)] if opening else []
        self._masks: dict[int, Tensor] = {}
        self._biases: dict[int, Tensor] = {}
        ids, positions = [families[0].prompt[:opening]], [np.arange(opening)]
        targets = [np.full(opening, IGNORED)]
        for prompt, branches, gaps in families:
            shared = len(prompt) - 1
            spaced = np.arange(shared + max((len(b.ids) for b in branches), default=0))
            for place, gap in gaps:
                spaced[place:] += gap
            ids.append(prompt[opening:shared])
            positions.append(spaced[opening:shared])
            targets.append(np.full(shared - opening, IGNORED))
            for tokens, given in branches:
                ids += [prompt[shared:], tokens[:-1]]
                positions.append(spaced[shared : shared + len(tokens)])
                targets += [np.full(given, IGNORED), tokens[given:]]
            lengths = [len(branch.ids) for branch in branches]
            self._add_spans([0] if opening else [], shared - opening, lengths)
        self.ids, self.positions, self.targets = (
            torch.from_numpy(np.concatenate(parts, dtype=np.int64, casting="unsafe"))[None]
            for parts in (ids, positions, targets)
        )
        self.places = torch.from_numpy(np.flatnonzero(self.targets.numpy() != IGNORED))
        self.to(device)

    def _add_spans(self, shared: list[int], prompt: int, lengths: list[int]) -> None:
        if len(lengths) <= 1 or not (prompt or shared):
            self.spans += [_Span(prompt + length, shared) for length in lengths or [0]]
            return
        if prompt:
            self.spans.append(_Span(prompt, shared))
            shared = [*shared, len(self.spans) - 1]
        most = _GPU_BUNDLE_TOKENS if self.for_gpu else _CPU_BUNDLE_TOKENS
        self.spans += [_Span(sum(bundle), shared, bundle) for bundle in _bundles(lengths, most)]

    def to(self, device: Any, **_: Any) -> "Packing":
        for name in ("ids", "positions", "targets", "places"):
            setattr(self, name, _sent(getattr(self, name), device))
        return self

    @cached_property
    def runs(self) -> list[flash.Run]:
        """Each opening, prompt and branch, in the row's order."""
        edges = [0, *accumulate(span.length for span in self.spans)]
        runs = []
        for start, span in zip(edges, self.spans, strict=False):
            shared = [range(edges[index], edges[index + 1]) for index in span.shared]
            inner = pairwise(accumulate(span.lengths or [span.length], initial=start))
            runs += [flash.Run(range(begin, end), shared) for begin, end in inner if end > begin]
        return runs

    @property
    def pairs(self) -> int:
        """Of a token and one that it sees."""
        return sum(len(run.own) * (2 * run.keys - len(run.own) + 1) // 2 for run in self.runs)

    @cached_property
    def tables(self) -> flash.Tables | None:
        """For one call of FlashAttention, if the device has it and the keys' copies are few."""
        device = self.ids.device
        if not (self.like_gpu or has_flash(device)):
            return None
        if sum(run.keys for run in self.runs) > _MOST_COPIES * self.ids.shape[1]:
            return None
        return flash.tables_of(self.runs, lambda tensor: _sent(tensor, device))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        narrow = query.dtype != torch.float32
        if narrow and query.shape[3] == value.shape[3] in flash.HEAD_SIZES and self.tables:
            return flash.FlashLayout(self.tables).attend(layer, query, key, value, scale)
        if not self.for_gpu and query.dtype == torch.bfloat16 and self._most_keys <= _SHORT_KEYS:
            return self._attend_by_products(query, key, value, scale)
        return self._attend_by_spans(query, key, value, scale)

    def _attend_by_spans(self, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        lengths = [span.length for span in self.spans]
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        queries, keys, values = (tensor.split(lengths, 2) for tensor in (query, key, value))
        outputs = []
        for index, span in enumerate(self.spans):
            k, v = self._seen(keys, index), self._seen(values, index)
            mask = self._mask(index) if span.shared else None
            output = scaled_dot_product_attention(
                queries[index], k, v, mask, is_causal=mask is None, scale=scale
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    def _seen(self, parts: Sequence[Tensor], index: int) -> Tensor:
        """The keys or the values that a span attends to."""
        shared = [parts[earlier] for earlier in self.spans[index].shared]
        return torch.cat([*shared, parts[index]], -2) if shared else parts[index]

    def _shared_tokens(self, span: _Span) -> int:
        return sum(self.spans[index].length for index in span.shared)

    def _mask(self, index: int) -> Tensor:
        """[span, shared + span]: a token sees back to the start of its own branch."""
        if index not in self._masks:
            span, device = self.spans[index], self.ids.device
            lengths, shared = span.lengths or [span.length], self._shared_tokens(span)
            starts = torch.from_numpy(np.repeat(np.cumsum(lengths) - lengths, lengths))
            starts = _sent(starts, device)[:, None]
            keys = torch.arange(-shared, span.length, device=device)
            self._masks[index] = (keys < 0) | ((keys >= starts) & (keys <= keys[shared:, None]))
        return self._masks[index]

    @cached_property
    def _most_keys(self) -> int:
        return max(span.length + self._shared_tokens(span) for span in self.spans)

    def _attend_by_products(self, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        """Attention spelt out. In bfloat16 on a CPU, torch's kernel takes three times as long."""
        lengths = [span.length for span in self.spans]
        heads, size = query.shape[1], query.shape[3]
        key_heads = key.shape[1]
        queries, keys, values = (tensor[0].split(lengths, 1) for tensor in (query, key, value))
        outputs = []
        for index, length in enumerate(lengths):
            k, v = self._seen(keys, index), self._seen(values, index)
            if index not in self._biases:
                mask = self._mask(index)
                bias = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
                self._biases[index] = bias.repeat(heads // key_heads, 1)
            # Heads that share their keys are laid end to end, so that no key is copied.
            grouped = queries[index].reshape(key_heads, -1, size)
            scores = torch.baddbmm(self._biases[index], grouped, k.mT, alpha=scale or size**-0.5)
            if scores.detach().amax(-1).abs().max() > _LARGE_SCORE:
                return self._attend_by_spans(query, key, value, scale)
            outputs.append((scores.softmax(-1) @ v).view(heads, length, size))
        return torch.cat(outputs, 1)[None]

    def logprobs(
        self, model: Any, vocabulary: int, temperature: float = 1, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Of every target in order, for a model inside a TRL trainer; and its entropy, if asked."""
        # On a CPU, TRL's head computes in float32, and doubles the time of a step in bfloat16.
        # Ranks must not choose by their own rows, or their collectives would differ.
        alone_on_cpu = not self.for_gpu and not torch.distributed.is_initialized()
        few_logits = alone_on_cpu and len(self.places) * vocabulary <= _LOGITS_AT_ONCE
        if vocabulary > SMALL_VOCABULARY and not few_logits:
            # TRL's head works in chunks, and already knows the trainer's temperature.
            fused = self.forward(
                model, self.ids, self.positions, fused_lm_head=True, shift_labels=self.targets
            )
            spread = fused.entropy[0, self.places] if entropy else None
            return fused.log_probs[0, self.places], spread
        logits = self.forward(model, self.ids, self.positions, logits_to_keep=self.places).logits
        logits = logits.squeeze(0).float()
        logits = logits if temperature == 1 else logits / temperature
        spread = torch.special.entr(logits.detach().softmax(-1)).sum(-1) if entropy else None
        return -cross_entropy(logits, self.targets[0, self.places], reduction="none"), spread


def _sent(tensor: Tensor, device: Any) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if tensor.is_cpu and torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _bundles(lengths: list[int], most: int) -> Iterator[list[int]]:
    """Short branches share one attention call; their masked-out pairs cost less than a call."""
    bundle: list[int] = []
    for length in lengths:
        if bundle and sum(bundle) + length > most:
            yield bundle
            bundle = []
        bundle.append(length)
    yield bundle
