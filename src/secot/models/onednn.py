"""Linear layers for inference on a CPU, through oneDNN and with weights in its own layout.

torch gives float32 products to MKL, which on an AMD EPYC runs at half of oneDNN's speed. And both
rearrange a weight at every call, which is most of the cost of a product with few rows.
"""

from typing import Any

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 100_000
"""oneDNN compiles a kernel for each number of rows, which a small layer does not repay."""
_USUAL_ROWS = 64


class OneDnnLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.arranged = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _USUAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.arranged, self.bias, "none", [], "")


def _is_supported(dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_x86 and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32


def use_onednn(model: Any) -> None:
    """Afterwards the model can be neither trained nor saved. A tiny one is left as it is."""
    if not _is_supported(model.dtype) or model.config.hidden_size**2 < _LEAST_WEIGHTS:
        return
    for parent in [module for module in model.modules() if type(module) is not nn.Linear]:
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                setattr(parent, name, OneDnnLinear(child))
