"""Attention spelt out for a CPU, in the place of FlashAttention's CUDA kernel.

`test_gpu.py` runs the same comparisons on the real kernel.
"""

from itertools import pairwise

import torch

_LIBRARY = torch.library.Library("aten", "IMPL")


def _sequences(query, key, value, query_edges, key_edges, scale):
    group = query.shape[1] // key.shape[1]
    edges = zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True)
    for queries, keys in ((slice(*a), slice(*b)) for a, b in edges):
        q = query[queries].float().transpose(0, 1)
        k, v = (t[keys].float().repeat_interleave(group, 1).transpose(0, 1) for t in (key, value))
        visible = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1]).bool()
        yield queries, keys, q, k, v, (q @ k.mT * scale).masked_fill(~visible, -torch.inf)


def _forward(query, key, value, query_edges, key_edges, *_, scale):
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for queries, _, _, _, v, scores in _sequences(query, key, value, query_edges, key_edges, scale):
        output[queries] = (scores.softmax(-1) @ v).transpose(0, 1)
        log_sums[:, queries] = scores.logsumexp(-1)
    return output, log_sums, *[torch.empty(0)] * 3


def _backward(gradient, query, key, value, _output, _sums, query_edges, key_edges, *_, scale):
    of_query, of_key, of_value = map(torch.empty_like, (query, key, value))
    sequences = _sequences(query, key, value, query_edges, key_edges, scale)
    for queries, keys, q, k, v, scores in sequences:
        shares, g = scores.softmax(-1), gradient[queries].float().transpose(0, 1)
        of_shares = g @ v.mT
        of_scores = scale * shares * (of_shares - (of_shares * shares).sum(-1, keepdim=True))
        of_query[queries] = (of_scores @ k).transpose(0, 1)
        for whole, part in ((of_key, of_scores.mT @ q), (of_value, shares.mT @ g)):
            whole[keys] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return of_query, of_key, of_value


def stand_in_for_flash_attention():
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", "CPU"):
        _LIBRARY.impl("_flash_attention_forward", _forward, "CPU")
        _LIBRARY.impl("_flash_attention_backward", _backward, "CPU")
