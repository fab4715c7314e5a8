"""Inference on a CPU through oneDNN, with weights in its own layout.

torch gives float32 products to MKL, which on an AMD EPYC runs at half of oneDNN's speed. And both
rearrange a weight at every call, which is most of the cost of a product with few rows.

The plainest decoders also get a block of our own, with five products that take in the activation
and the residual sums. Any other keeps its modules, and only its linear layers are replaced.
"""

from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from secot.models.attention import Layout, is_packed
from secot.models.lean import MODEL_TYPES

_LEAST_WEIGHTS = 100_000
"""oneDNN compiles a kernel for each number of rows, which a small layer does not repay."""
_LEAST_SCORES = 50_000
_USUAL_ROWS = 64


class OneDnnLinear(nn.Module):
    def __init__(self, dtype: torch.dtype, *linears: nn.Linear) -> None:
        """The outputs of `linears`, side by side."""
        super().__init__()
        weight = torch.cat([linear.weight.detach().to(dtype) for linear in linears])
        biases = [linear.bias.detach().to(dtype) for linear in linears if linear.bias is not None]
        self.dtype, self.bias = dtype, torch.cat(biases) if biases else None
        self.arranged = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)

    def forward(self, inputs: Tensor, activation: str = "none") -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise.default
        return product(inputs.to(self.dtype), self.arranged, self.bias, activation, [], "")

    def combined(self, inputs: Tensor, operation: str, other: Tensor) -> Tensor:
        """The output, with `other` taken in by "add" or "mul"."""
        product = torch.ops.mkldnn._linear_pointwise.binary
        return product(inputs, other, self.arranged, self.bias, operation)


class PlainBlock(nn.Module):
    """A decoder layer of one of `MODEL_TYPES`. It takes one row, and attends only by a layout."""

    def __init__(self, dtype: torch.dtype, block: Any) -> None:
        super().__init__()
        attention, mlp = block.self_attn, block.mlp
        self.number, self.scale, self.dtype = attention.layer_idx, attention.scaling, dtype
        self.head_size, self.heads = attention.head_dim, attention.config.num_attention_heads
        self.key_heads = attention.config.num_key_value_heads
        self.epsilon = attention.config.rms_norm_eps
        self.first_gain = block.input_layernorm.weight.detach().to(dtype)
        self.second_gain = block.post_attention_layernorm.weight.detach().to(dtype)
        self.head_norms = (
            [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []
        )
        self.qkv = OneDnnLinear(dtype, attention.q_proj, attention.k_proj, attention.v_proj)
        self.out, self.gate, self.up, self.down = (
            OneDnnLinear(dtype, linear)
            for linear in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )

    def forward(self, hidden: Tensor, position_embeddings: Any, layout: Layout, **_: Any) -> Tensor:
        hidden = hidden[0].to(self.dtype)  # [tokens, hidden size]
        normed = rms_norm(hidden, hidden.shape[1:], self.first_gain, self.epsilon)
        hidden = self.out.combined(self._attend(normed, position_embeddings, layout), "add", hidden)
        normed = rms_norm(hidden, hidden.shape[1:], self.second_gain, self.epsilon)
        inner = self.up.combined(normed, "mul", self.gate.forward(normed, "swish"))
        return self.down.combined(inner, "add", hidden)[None]

    def _attend(self, normed: Tensor, rotation: Any, layout: Layout) -> Tensor:
        # [1, heads of queries, keys and values, tokens, head size]
        joined = self.qkv.forward(normed).view(1, len(normed), -1, self.head_size).transpose(1, 2)
        query, key, value = joined.split([self.heads, self.key_heads, self.key_heads], 1)
        for norm, heads in zip(self.head_norms, (query, key), strict=False):
            heads.copy_(norm(heads))
        _rotate(joined[:, : self.heads + self.key_heads], *rotation)
        layout.layers_seen += 1
        attended = layout.attend(self.number, query, key, value, self.scale)
        return attended.transpose(1, 2).reshape(len(normed), -1).contiguous()


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Rotary positions, in place."""
    first, second = (heads * sin).chunk(2, -1)
    lower, upper = heads.mul_(cos).chunk(2, -1)
    lower.sub_(second)
    upper.add_(first)


def repays(bias: Tensor) -> bool:
    """Whether `attention` beats torch's own, for scores of this shape, type and device.

    It would round the scores to a narrower type, which ruins large ones.
    """
    is_large = bias.numel() >= _LEAST_SCORES
    return is_large and bias.is_cpu and bias.dtype == torch.float32 and _is_supported(bias.dtype)


def attention(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: Any) -> Tensor:
    """As `scaled_dot_product_attention`, for a batch of one."""
    product = torch.ops.mkldnn._linear_pointwise
    query = query * (scale or query.shape[3] ** -0.5)
    outputs = []
    for own_query, own_keys, own_values in zip(query[0], keys[0], values[0], strict=True):
        weights = product.binary(own_query, bias, own_keys, None, "add").softmax(-1)
        outputs.append(product.default(weights, own_values.T, None, "none", [], ""))
    return torch.stack(outputs)[None]


def suits_onednn(model: Any, dtype: torch.dtype) -> bool:
    is_wide = is_packed(model) and model.config.hidden_size**2 >= _LEAST_WEIGHTS
    return is_wide and model.device.type == "cpu" and _is_supported(dtype)


@cache
def _is_supported(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def use_onednn(model: Any, dtype: torch.dtype) -> Any:
    """Afterwards the model computes in `dtype`, and can be neither trained nor saved."""
    if model.config.model_type in MODEL_TYPES and model.config.hidden_act == "silu":
        blocks = model.base_model.layers
        for number in range(len(blocks)):
            blocks[number] = PlainBlock(dtype, blocks[number])
    for parent in [module for module in model.modules() if type(module) is not nn.Linear]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, OneDnnLinear(dtype, child))
    return model


def with_own_modules(module: Any) -> Any:
    """A copy that shares the weights. Its modules can be replaced while the original trains on."""
    twin = copy(module)
    twin._modules = module._modules | {
        name: with_own_modules(child) for name, child in module.named_children()
    }
    return twin
