"""One training step at full size, on tensors that have a shape and no data.

The model, its adapters, FSDP2, our packing, TRL's output head, recomputation and AdamW are the real
ones. The other ranks are torch's fake process group. Every tensor is counted while it lives, and
so is the work of a pass. Nothing is compiled: `models/lean.py` keeps the same tensors without that.

This cannot see CUDA's own memory, fragmentation, vLLM or DeepSpeed: `footprint.py` adds those.
"""

import copy
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import FullyShardedDataParallelPlugin
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights
from trl.kernels import chunked_logprob
from trl.trainer.utils import add_fused_lm_head

from secot.models import flash, lean
from secot.models.attention import ATTENTION
from secot.models.packing import SMALL_VOCABULARY, Family, Packing
from secot.training.passes import Plan
from secot.training.settings import TrainingSettings
from secot.training.sharding import all_ranks, shard
from secot.training.weights import with_adapters


class Step(NamedTuple):
    settings: TrainingSettings
    config: Any
    """The model's."""
    micro_batch: Sequence[Family]
    accumulates: bool
    shards: int | None
    """The ranks of FSDP2, or None where each holds the whole model."""
    new_rows: bool = False
    reference: bool = False
    plan: Plan = Plan()


@dataclass
class Work:
    """Of one forward and backward pass."""

    attention_calls: int = 0
    """In the forward pass, and again where it is recomputed."""
    host_waits: int = 0
    """Operations for whose result a host would have to wait."""
    flops: int = 0


class Rehearsed(NamedTuple):
    """In bytes, on one rank."""

    peak: int
    between_steps: int
    """Weights, optimizer state and the reference model."""
    work: Work


class CountedWork(TorchDispatchMode):
    def __init__(self, pairs: int = 0) -> None:
        """`pairs` are the packing's, since fake tables do not say which tokens see each other."""
        super().__init__()
        self.work, self.pairs = Work(), pairs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        operator = getattr(func, "overloadpacket", None)
        if operator in _ATTENTION:
            self.work.attention_calls += 1
        if operator in _PRODUCTS_PER_PAIR:
            self.work.flops += 2 * _PRODUCTS_PER_PAIR[operator] * self.pairs * args[0][0].numel()
        elif operator in flop_registry:
            self.work.flops += flop_registry[operator](*args, **kwargs or {}, out_val=result)
        self.work.host_waits += _waits(func, args)
        return result


_ATTENTION = (torch.ops.secot.attend, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu)
_PRODUCTS_PER_PAIR = {torch.ops.secot.attend: 2, torch.ops.secot.attend_backward: 4}


def _waits(func: Any, args: Any) -> bool:
    """A number is read, or the shape of a result depends on the data."""
    if func is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of every storage that an operation makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as operations on this rank's shard.
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self.count(tensor.untyped_storage())
        if func is torch.ops.secot.attend_backward.default:
            self.peak = max(self.peak, self.now + flash.backward_workspace(*args))
        return result

    def count(self, storage: Any) -> None:
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self._free, key)
        self.now += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.now)

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)

    @contextmanager
    def counting(self) -> Iterator[None]:
        """FSDP frees gathered weights by resizing their storage, which is no operation."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: Any, size: int) -> Any:
            resize(storage, size)
            self.count(storage)
            return storage

        with patch.object(torch.UntypedStorage, "resize_", counted_resize), self:
            yield


def rehearse(step: Step, fake: bool = True) -> Rehearsed:
    """Without `fake`, the tensors are real. That is how the rehearsal itself is tested."""
    packing, memory = Packing(step.micro_batch, like_gpu=True), LiveTensors()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        mesh = stack.enter_context(_fake_ranks(step.shards))
        stack.enter_context(_kernels_in_place())
        if fake:
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(memory.counting())
        policy = _sharded(step, _policy(step), mesh)
        reference = _sharded(step, _reference(step), mesh) if step.reference else None
        trained = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        # The first step makes the optimizer's state, and the second is the one that counts.
        if mesh is None:
            for parameter in trained:
                parameter.grad = torch.zeros_like(parameter)
        else:
            _micro_batch(step, packing, policy, reference)
        optimizer.step()
        gradients = sum(_bytes_here(parameter.grad) for parameter in trained)
        between_steps = memory.now - gradients
        if not step.accumulates:
            optimizer.zero_grad()
        memory.peak = memory.now
        with CountedWork(packing.pairs) as counted:
            _micro_batch(step, packing, policy, reference)
        # On a GPU, TRL's head picks the targets' states and labels by a mask.
        fused = not step.plan.lean and step.config.vocab_size > SMALL_VOCABULARY
        counted.work.host_waits += 2 * fused * (1 + step.reference)
        return Rehearsed(memory.peak, between_steps, counted.work)


def _bytes_here(tensor: Any) -> int:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).nbytes


@contextmanager
def _fake_ranks(count: int | None) -> Iterator[Any]:
    if count is None:
        yield None
        return
    dist.init_process_group("fake", rank=0, world_size=count, store=FakeStore())
    try:
        yield all_ranks("cpu")
    finally:
        dist.destroy_process_group()


def _kernels_in_place() -> Any:
    """On a GPU, TRL's head works on each tile of logits in place. On a CPU it makes copies."""

    def nothing(*_: Any, **__: Any) -> None:
        return None

    return patch.multiple(chunked_logprob, _forward_tile=nothing, _backward_tile=nothing)


def _compute_dtype(settings: TrainingSettings) -> Any:
    """As on a GPU, where bfloat16 is the default."""
    narrow = settings.trainer_value("bf16", True) or settings.trainer_value("fp16")
    return torch.bfloat16 if narrow else torch.float32


def _model(step: Step, dtype: Any) -> Any:
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(step.config),
            dtype=dtype,
            attn_implementation=ATTENTION,
            trust_remote_code=step.settings.trust_remote_code,
        )
    model.tie_weights()
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    return model


def _sharded(step: Step, model: Any, mesh: Any) -> Any:
    if mesh is not None:
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
        )
        shard(model, plugin, _compute_dtype(step.settings), mesh)
    return model


def _policy(step: Step) -> Any:
    settings = step.settings
    model = _model(step, torch.bfloat16 if settings.keeps_frozen_narrow else torch.float32)
    if settings.trainer_value("gradient_checkpointing", True) and not step.plan.lean:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if settings.use_peft:
        # peft converts its new layers with `Module.to`, which cannot swap fake tensors.
        with patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
            model = with_adapters(model, settings, step.new_rows)
    return model.train()


def _reference(step: Step) -> Any:
    return _model(step, _compute_dtype(step.settings)).requires_grad_(False).eval()


def _micro_batch(step: Step, packing: Packing, policy: Any, reference: Any) -> None:
    """Both trainers' losses add only a few numbers per token to these log-probabilities."""
    if step.plan.lean:
        lean.summed_loss(policy, packing, step.plan.recompute, step.plan.compiled).backward()
        return
    narrow = _compute_dtype(step.settings) != torch.float32
    with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
        if reference is not None:
            with torch.no_grad():
                packing.logprobs(reference, step.config.vocab_size)
        logprobs, _ = packing.logprobs(policy, step.config.vocab_size)
    logprobs.sum().backward()
