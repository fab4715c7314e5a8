"""The memory of one GPU: a rehearsed step, plus formulas for what a rehearsal cannot see."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from secot.files import Row
from secot.models.architectures import packs
from secot.models.packing import Family
from secot.planning.shape import GIB
from secot.settings import merge
from secot.training.costs import CUDA_BYTES, HEADROOM, Workload
from secot.training.fitting import plan_passes, rows_of_size
from secot.training.passes import Plan, tokens_of
from secot.training.rehearsal import Rehearsed, Step, rehearse
from secot.training.stock_memory import stock_step

_VLLM_BYTES = 2 * GIB
"""What vLLM needs of its share besides weights and cache."""
_ZERO_BUCKET_BYTES = 2 * GIB
_VLLM_DEFAULT_SHARE = 0.3
_SPREAD = "vllm_tensor_parallel_size"
_PER_DEVICE = "per_device_train_batch_size"
_ACCUMULATION = "gradient_accumulation_steps"


@dataclass(frozen=True)
class Footprint:
    workload: Workload
    config: Any
    heaviest: Family
    """The example that takes the most memory. A micro-batch is filled with copies of it."""

    @cached_property
    def plan(self) -> Plan:
        if self.workload.is_grpo:
            return Plan()
        return plan_passes(self.workload, self.config, self.heaviest)

    @cached_property
    def rehearsed(self) -> Rehearsed:
        workload, hardware, plan = self.workload, self.workload.hardware, self.plan
        batches, heaviest = workload.batches, tokens_of(self.heaviest)
        count = min(batches.per_device, plan.rows or batches.per_device)
        # A few rows may all be the heaviest. Many rows will not be.
        tokens = max(workload.heaviest_micro_batch, heaviest) if plan.lean else count * heaviest
        in_a_pass = max(heaviest, min(tokens, plan.tokens or tokens))
        is_cut = in_a_pass < tokens or count < batches.per_device
        step = Step(
            workload.settings,
            self.config,
            rows_of_size(self.heaviest, in_a_pass),
            accumulates=is_cut or batches.accumulation > 1,
            # ZeRO's shards are as large as FSDP2's.
            shards=None if hardware.sharding == "ddp" else hardware.gpus,
            new_rows=workload.new_rows,
            reference=workload.has_reference,
            plan=plan,
        )
        return rehearse(step)

    def parts(self) -> dict[str, float]:
        """Bytes at the peak. Those that are not named `rehearsed` are formulas."""
        workload = self.workload
        if packs(self.config):
            method, state = "rehearsed", float(self.rehearsed.between_steps)
            step = self.rehearsed.peak - state
        else:
            in_rows = self._with({_PER_DEVICE: workload.settings.trainer_value(_PER_DEVICE)})
            method = "estimated"
            state, step = stock_step(in_rows.workload, self.config, self.heaviest)
        parts = {
            f"{method}_state": state,
            f"{method}_step": step,
            "backend": self._backend_bytes(),
            "rollouts": self._rollout_bytes(),
            "cuda": CUDA_BYTES,
        }
        if self.colocates and workload.settings.trainer_value("vllm_enable_sleep_mode"):
            # vLLM and the step take turns. Between them, weights pass over one tensor at a time.
            awake = parts["rollouts"] + 4 * workload.shape.table_parameters
            parts["rollouts"] = max(0, awake - step)
        return {name: size for name, size in parts.items() if size}

    def facts(self) -> Row:
        """Of the largest pass, for `secot check` to print."""
        if not packs(self.config):
            return {}
        plan, work = self.plan, self.rehearsed.work
        return ({"passes": str(plan)} if plan.lean else {}) | {
            "attention_calls_in_a_pass": work.attention_calls,
            "host_waits_in_a_pass": work.host_waits,
            "teraflops_in_a_pass": float(f"{work.flops / 1e12:.3g}"),
        }

    def least_bytes(self) -> float:
        """By formulas alone, and without the step's activations."""
        workload, hardware = self.workload, self.workload.hardware
        narrow_copies = workload.has_reference + workload.settings.use_peft
        state = 16 * workload.trained + 2 * workload.shape.parameters * narrow_copies
        shards = 1 if hardware.sharding == "ddp" else hardware.gpus
        sleeps = workload.settings.trainer_value("vllm_enable_sleep_mode")
        rollouts = 0 if sleeps else self._rollout_bytes()
        return state / shards + self._backend_bytes() + rollouts + CUDA_BYTES

    def _backend_bytes(self) -> float:
        workload, hardware = self.workload, self.workload.hardware
        if hardware.sharding == "ddp":  # It reduces gradients in buckets, which are copies.
            return 4 * workload.trained if hardware.gpus > 1 else 0
        if hardware.sharding == "fsdp2":
            return 0
        narrow = 2 * workload.shape.parameters
        if hardware.sharding == "zero3":
            return narrow / hardware.gpus + _ZERO_BUCKET_BYTES
        return narrow * (1 + workload.has_reference) + _ZERO_BUCKET_BYTES

    @property
    def colocates(self) -> bool:
        value = self.workload.settings.trainer_value
        return (
            self.workload.is_grpo and value("use_vllm", True) and value("vllm_mode") == "colocate"
        )

    @property
    def vllm_share(self) -> float:
        value = self.workload.settings.trainer_value
        return value("vllm_gpu_memory_utilization", _VLLM_DEFAULT_SHARE)

    @property
    def least_vllm_share(self) -> float:
        """vLLM starts only with room for its weights and for one whole rollout."""
        shape, value = self.workload.shape, self.workload.settings.trainer_value
        tokens = value("vllm_max_model_length") or self._rollout_tokens
        needed = 2 * shape.parameters + shape.cache_bytes * tokens
        needed = needed / value("vllm_tensor_parallel_size", 1) + _VLLM_BYTES
        return needed / (self.workload.hardware.card.gib * GIB)

    @property
    def _rollout_tokens(self) -> int:
        return len(self.heaviest.prompt) + len(self.heaviest.branches[0].ids)

    def _rollout_bytes(self) -> float:
        workload, hardware, shape = self.workload, self.workload.hardware, self.workload.shape
        if self.colocates:
            return max(self.vllm_share, self.least_vllm_share) * hardware.card.gib * GIB
        if not workload.is_grpo or workload.settings.trainer_value("use_vllm"):
            return 0
        # The transformers engine fits its cache into what is free, but needs a whole model.
        sharded = hardware.sharding in ("fsdp2", "zero3")
        return shape.stored_bytes * shape.parameters if sharded else 0

    def remedy(self) -> Row | None:
        """The fewest changes, in their order, after which a rehearsal fits with headroom."""
        changes = list(self._changes())
        room = (1 - HEADROOM) * self.workload.hardware.card.gib * GIB

        def fits_after(last: int) -> bool:
            return sum(reduce(Footprint._with, changes[: last + 1], self).parts().values()) <= room

        last = bisect_left(range(len(changes)), True, key=fits_after)
        return merge(*changes[: last + 1]) if last < len(changes) else None

    def _changes(self) -> Iterator[Row]:
        """Those that leave the result as it is come first."""
        workload, hardware, settings = self.workload, self.workload.hardware, self.workload.settings
        if not settings.trainer_value("gradient_checkpointing", True):
            yield {"gradient_checkpointing": True}
        if hardware.gpus > 1 and hardware.sharding != "fsdp2":
            yield {"sharding": "fsdp2"}
        if settings.model_dump().get("tokens_per_pass"):
            yield {"tokens_per_pass": tokens_of(self.heaviest)}
        if (batches := workload.batches).per_device > 1 and not self.plan.lean:
            smaller: Row = {_PER_DEVICE: 1}
            if not settings.examples_per_step or settings.trainer_value(_ACCUMULATION):
                smaller[_ACCUMULATION] = batches.per_device * batches.accumulation
            yield smaller
        on_a_node = min(hardware.gpus, hardware.gpus_per_node)
        if self.colocates and on_a_node % 4 == 0 and not settings.trainer_value(_SPREAD):
            least = self._with({_SPREAD: 4}).least_vllm_share
            yield {_SPREAD: 4, "vllm_gpu_memory_utilization": round(least + 0.04, 2)}
        if self.colocates and not settings.trainer_value("vllm_enable_sleep_mode"):
            yield {"vllm_enable_sleep_mode": True}
        if not settings.keeps_frozen_narrow:
            yield {"use_peft": True, "frozen_dtype": "bfloat16"}
        if workload.new_rows and settings.lora_embeddings:
            yield {"lora_embeddings": False}

    def _with(self, change: Row) -> "Footprint":
        workload = self.workload
        if "sharding" in change:
            workload = replace(workload, hardware=workload.hardware._replace(**change))
        else:
            workload = replace(workload, settings=workload.settings.model_copy(update=change))
        return replace(self, workload=workload)
