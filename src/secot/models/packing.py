"""Many examples in one row, with no padding, and each prompt computed once.

A family is a prompt with the branches that continue it: one completion, the blocks of a tree-mode
trace, the rollouts of a GRPO group, or the texts to be scored. Each branch sees its prompt and
itself, at the positions that it would have alone.

    row:        p1 p2 | p3 a1 a2 | p3 b1 | q1 q2 c1 c2
    position:   0  1    2  3  4    2  3    0  1  2  3
    target:     -  -    a1 a2 a3   b1 b2   -  c1 c2 c3
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from secot.models.attention import Layout

IGNORED = -100
SMALL_VOCABULARY = 8192
_LOGITS_AT_ONCE = 2**27
_SHORT_KEYS = 2048
_GPU_BUNDLE_TOKENS, _CPU_BUNDLE_TOKENS = 2048, 160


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
    length: int
    trunk: int | None = None
    """The span that holds the shared prompt, if this one is a bundle of branches."""
    lengths: Sequence[int] = ()


class Packing(Layout):
    def __init__(
        self, families: Sequence[Family], device: Any = "cpu", like_gpu: bool = False
    ) -> None:
        """`like_gpu` leaves out the short cuts of a CPU, for a rehearsal of a GPU's memory."""
        self.for_gpu = like_gpu or torch.cuda.is_available()
        self.spans: list[_Span] = []
        self._masks: dict[int, Tensor] = {}
        self._biases: dict[int, Tensor] = {}
        ids, positions, targets = [], [], []
        for prompt, branches, gaps in families:
            shared = len(prompt) - 1
            spaced = np.arange(shared + max((len(b.ids) for b in branches), default=0))
            for place, gap in gaps:
                spaced[place:] += gap
            ids.append(prompt[:shared])
            positions.append(spaced[:shared])
            targets.append(np.full(shared, IGNORED))
            for tokens, given in branches:
                ids += [prompt[shared:], tokens[:-1]]
                positions.append(spaced[shared : shared + len(tokens)])
                targets += [np.full(given, IGNORED), tokens[given:]]
            self._add_spans(shared, [len(branch.ids) for branch in branches])
        self.ids, self.positions, self.targets = (
            torch.from_numpy(np.concatenate(parts, dtype=np.int64, casting="unsafe"))[None]
            for parts in (ids, positions, targets)
        )
        self.places = (self.targets[0] != IGNORED).nonzero()[:, 0]
        self.to(device)

    def _add_spans(self, shared: int, lengths: list[int]) -> None:
        if len(lengths) <= 1 or not shared:
            self.spans += [_Span(shared + length) for length in lengths or [0]]
            return
        trunk = len(self.spans)
        self.spans.append(_Span(shared))
        most = _GPU_BUNDLE_TOKENS if self.for_gpu else _CPU_BUNDLE_TOKENS
        self.spans += [_Span(sum(bundle), trunk, bundle) for bundle in _bundles(lengths, most)]

    def to(self, device: Any, **_: Any) -> "Packing":
        for name in ("ids", "positions", "targets", "places"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def _sent(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self.ids.device, non_blocking=True)

    def _mask(self, index: int, shared: int) -> Tensor:
        """[bundle, prompt + bundle]: a token sees back to the start of its own branch."""
        if index not in self._masks:
            lengths = self.spans[index].lengths
            starts = self._sent(np.repeat(np.cumsum(lengths) - lengths, lengths))[:, None]
            keys = torch.arange(-shared, len(starts), device=self.ids.device)
            self._masks[index] = (keys < 0) | ((keys >= starts) & (keys <= keys[shared:, None]))
        return self._masks[index]

    @cached_property
    def _edges(self) -> Tensor | None:
        """Where the spans meet, if one call of FlashAttention can take them all."""
        if not self.ids.is_cuda or torch.cuda.get_device_capability() < (8, 0):
            return None
        if any(span.trunk is not None for span in self.spans):
            return None
        return self._sent(np.cumsum([0, *(span.length for span in self.spans)], dtype=np.int32))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        lengths = [span.length for span in self.spans]
        if not self.for_gpu and query.dtype == torch.bfloat16 and self._most_keys <= _SHORT_KEYS:
            return self._attend_by_products(query, key, value, scale)
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        if query.dtype != torch.float32 and (edges := self._edges) is not None:
            rows, most = (tensor[0].transpose(0, 1) for tensor in (query, key, value)), max(lengths)
            whole = varlen_attn(*rows, edges, edges, most, most, scale=scale, window_size=(-1, 0))
            return whole.transpose(0, 1)[None]
        queries, keys, values = (tensor.split(lengths, 2) for tensor in (query, key, value))
        outputs = []
        for index, (_, trunk, _) in enumerate(self.spans):
            k, v, mask = keys[index], values[index], None
            if trunk is not None:
                k, v = torch.cat([keys[trunk], k], 2), torch.cat([values[trunk], v], 2)
                mask = self._mask(index, lengths[trunk])
            output = scaled_dot_product_attention(
                queries[index], k, v, mask, is_causal=mask is None, scale=scale
            )
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    @cached_property
    def _most_keys(self) -> int:
        return max(
            s.length + (0 if s.trunk is None else self.spans[s.trunk].length) for s in self.spans
        )

    def _attend_by_products(self, query: Tensor, key: Tensor, value: Tensor, scale: Any) -> Tensor:
        """Attention spelt out. In bfloat16 on a CPU, torch's kernel takes three times as long."""
        lengths = [span.length for span in self.spans]
        heads, size = query.shape[1], query.shape[3]
        key_heads = key.shape[1]
        queries, keys, values = (tensor[0].split(lengths, 1) for tensor in (query, key, value))
        outputs = []
        for index, (length, trunk, _) in enumerate(self.spans):
            k, v = keys[index], values[index]
            if trunk is not None:
                k, v = torch.cat([keys[trunk], k], 1), torch.cat([values[trunk], v], 1)
            if index not in self._biases:
                causal = torch.ones(length, length, dtype=torch.bool).tril()
                mask = causal if trunk is None else self._mask(index, lengths[trunk])
                bias = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
                self._biases[index] = bias.repeat(heads // key_heads, 1)
            # Heads that share their keys are laid end to end, so that no key is copied.
            grouped = queries[index].reshape(key_heads, -1, size)
            scores = torch.baddbmm(self._biases[index], grouped, k.mT, alpha=scale or size**-0.5)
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


def _bundles(lengths: list[int], most: int) -> Iterator[list[int]]:
    """Short branches share one attention call; their masked-out pairs cost less than a call."""
    bundle: list[int] = []
    for length in lengths:
        if bundle and sum(bundle) + length > most:
            yield bundle
            bundle = []
        bundle.append(length)
    yield bundle
