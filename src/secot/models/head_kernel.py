"""`head.logits_to_gradient` for a GPU. Triton comes only with torch's builds for GPUs."""

# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def rows_to_gradient(logits, targets, losses, vocabulary, width, BLOCK: tl.constexpr):
    """One program for each row. It reads the row twice, and computes in float32."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * width
    target = tl.load(targets + row)
    chosen = tl.load(logits + target).to(tl.float32)

    # The target stays out of the sum, so that a probability near 1 keeps its distance from 1.
    largest, others = chosen, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width).to(tl.float32)
        values = tl.where((columns < vocabulary) & (columns != target), values, -float("inf"))
        larger = tl.maximum(largest, tl.max(values))
        others = others * tl.exp(largest - larger) + tl.sum(tl.exp(values - larger))
        largest = larger
    total = others + tl.exp(chosen - largest)
    tl.store(losses + row, largest - chosen + tl.log(total))

    tl.debug_barrier()  # Every thread has read the target's logit before any overwrites it.
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width).to(tl.float32)
        gradient = tl.where(columns == target, -others, tl.exp(values - largest)) / total
        tl.store(logits + columns, tl.where(columns < vocabulary, gradient, 0.0), columns < width)
