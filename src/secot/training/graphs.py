"""Small passes as CUDA graphs. A GPU finishes their kernels faster than Python can launch them.

A graph holds a forward and a backward pass of fixed sizes, and adds to gradients that stay in
place. The first pass of each size runs as usual, which also compiles it, and is then recorded.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from secot.models import lean
from secot.models.packing import Packing
from secot.models.padding import Padded, Sizes


class _Recorded(NamedTuple):
    sizes: Sizes
    row: Padded
    """The graph reads these very tensors."""
    graph: Any


class Graphs:
    def __init__(self, model: Any, compiled: bool) -> None:
        self._model, self._compiled = model.train(), compiled
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._gradients = {parameter: torch.zeros_like(parameter) for parameter in trained}
        self._scale, self._loss = (torch.zeros((), device=model.device) for _ in range(2))
        self._by_tokens: dict[int, _Recorded] = {}
        self._pool: Any = None
        self._stream: Any = None
        self.recordings = 0

    def begin_step(self) -> None:
        """The trainer drops the gradients after each step. Every pass then adds to ours."""
        torch._foreach_zero_(list(self._gradients.values()))
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient

    def run(self, packing: Packing, scale: float) -> Tensor:
        """Add the gradient of the summed loss times `scale`, and return that product."""
        needed = Sizes.needed(packing)
        known = self._by_tokens.get(needed.tokens)
        self._scale.fill_(scale)
        if known and known.sizes.holds(needed):
            values = Padded.of(packing, known.sizes).inputs
            for place, value in zip(known.row.inputs, values, strict=True):
                place.copy_(value.pin_memory(), non_blocking=True)
            known.graph.replay()
        else:
            self._run_and_record(packing, (known.sizes if known else needed).with_room_for(needed))
        return self._loss.clone()

    def _run_and_record(self, packing: Packing, sizes: Sizes) -> None:
        # Graphs share their memory, but a larger one cannot use the pieces of smaller ones.
        if sizes.tokens > max(self._by_tokens, default=0):
            self._by_tokens, self._pool = {}, torch.cuda.graph_pool_handle()
            # cuBLAS keeps a workspace for each stream, in the pool that first needed it.
            self._stream = torch.cuda.Stream()
        row, graph = Padded.of(packing, sizes).to(self._model.device), torch.cuda.CUDAGraph()
        self._pass(row)
        # A recording that fails would leave its stream as the current one.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self._pool, self._stream, "thread_local"),
        ):
            self._pass(row)
        self.recordings += 1
        self._by_tokens[sizes.tokens] = _Recorded(sizes, row, graph)

    def _pass(self, row: Padded) -> None:
        loss = lean.summed_loss(self._model, row, False, self._compiled) * self._scale
        loss.backward()
        self._loss.copy_(loss.detach())
