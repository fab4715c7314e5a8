"""What a training run takes in time, disk and host memory. All of it is formulas."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pstdev
from typing import Literal, NamedTuple

from secot.planning import speed
from secot.planning.shape import GIB, Shape
from secot.planning.speed import Card
from secot.training.batches import Batches
from secot.training.grpo_settings import GrpoSettings
from secot.training.settings import TrainingSettings
from secot.training.sft_settings import SftSettings

Sharding = Literal["ddp", "zero2", "zero3", "fsdp2"]

HEADROOM = 0.1
"""The share of a card to leave free, for fragmentation."""
CUDA_BYTES = 3 * GIB
"""CUDA's context, NCCL's buffers and the libraries' workspaces."""
_PROCESS_BYTES = 5 * GIB
"""Python with torch and CUDA's libraries. A vLLM engine takes as much again."""


class Hardware(NamedTuple):
    gpus: int = 1
    gpus_per_node: int = 8
    sharding: Sharding = "ddp"
    card: Card = Card()


class Lengths(NamedTuple):
    """In tokens, from all examples or from a sample of them."""

    prompt: float
    """The mean."""
    replies: Sequence[float]
    tree_mode: bool = False
    opening: int = 0
    """What all prompts begin with."""


@dataclass(frozen=True)
class Workload:
    settings: TrainingSettings
    hardware: Hardware
    shape: Shape
    examples: int
    lengths: Lengths
    new_rows: bool
    """Whether the embeddings have rows that LoRA must also train."""

    @property
    def is_grpo(self) -> bool:
        return isinstance(self.settings, GrpoSettings)

    @property
    def batches(self) -> Batches:
        return self.settings.batches(self.hardware.gpus)

    @property
    def may_be_lean(self) -> bool:
        """Whether `fitting.py` plans the passes, given a plain model."""
        alone = self.hardware.gpus == 1 and self.hardware.sharding == "ddp"
        return alone and isinstance(self.settings, SftSettings) and self.settings.allows_lean_passes

    @property
    def heaviest_micro_batch(self) -> int:
        """The tokens to expect in the largest micro-batch of the run, if its rows are random."""
        prompt, replies, _, opening = self.lengths
        rows = min(self.batches.per_device, self.examples)
        draws = self.steps * self.batches.accumulation
        spread = pstdev(replies) * math.sqrt(rows * (1 - rows / self.examples))
        excess = spread * NormalDist().inv_cdf(draws / (draws + 1))
        return round(opening + rows * (prompt - opening + fmean(replies)) + excess)

    @property
    def has_reference(self) -> bool:
        """With LoRA, the policy without its adapters serves."""
        return bool(self.settings.trainer_value("beta")) and not self.settings.use_peft

    @property
    def trained(self) -> int:
        """Parameters."""
        settings, shape = self.settings, self.shape
        if not settings.use_peft:
            return shape.parameters
        tables = shape.table_parameters if settings.lora_embeddings and self.new_rows else 0
        return settings.lora_r * shape.matrix_sides + tables

    @property
    def steps(self) -> int:
        if (given := self.settings.trainer_value("max_steps", -1)) > 0:
            return given
        per_epoch = self.examples / self.settings.examples_in_a_step(self.hardware.gpus)
        # GRPO leaves out a last, smaller batch, and may take several steps on each.
        per_epoch = max(1, math.floor(per_epoch)) if self.is_grpo else math.ceil(per_epoch)
        per_epoch *= self.settings.trainer_value("num_iterations", 1)
        return math.ceil(self.settings.trainer_value("num_train_epochs") * per_epoch)

    @property
    def step_seconds(self) -> float:
        shape, card, lengths = self.shape, self.hardware.card, self.lengths
        rows = self.batches.rows / self.hardware.gpus
        forward = fmean(
            speed.forward_flops(shape, lengths.prompt + reply, lengths.prompt * lengths.tree_mode)
            for reply in lengths.replies
        )
        passes = 3 + self.settings.trainer_value("gradient_checkpointing", not self.may_be_lean)
        passes += bool(self.settings.trainer_value("beta"))
        seconds = speed.training_seconds(
            shape, card, rows * passes * forward, self.batches.accumulation
        )
        if not self.is_grpo:
            return seconds
        group = self.settings.trainer_value("vllm_tensor_parallel_size", 1)
        rollouts = speed.generation_seconds(
            shape, card, rows * group, lengths.prompt, lengths.replies, group
        )
        return seconds + rollouts / self.settings.trainer_value("num_iterations", 1)

    @property
    def checkpoint_bytes(self) -> int:
        """Weights and AdamW's two moments in float32. DeepSpeed adds two narrow copies."""
        return self.trained * (16 if self.hardware.sharding.startswith("zero") else 12)

    @property
    def save_seconds(self) -> float:
        """A checkpoint, and a snapshot that may fall on the same step."""
        return (self.checkpoint_bytes + self._snapshot_bytes) / speed.DISK_BYTES_PER_SECOND

    @property
    def _export_bytes(self) -> int:
        dtype = self.settings.exported_dtype(self.settings.trainer_value("bf16", True))
        return self.shape.parameters * (2 if dtype == "bfloat16" else 4)

    @property
    def _snapshot_bytes(self) -> int:
        return 4 * self.trained if self.settings.use_peft else self._export_bytes

    @property
    def _candidates(self) -> int:
        return min(self.settings.candidates, self.steps)

    @property
    def _exports(self) -> int:
        """The snapshots, and the starting weights where they compete with them."""
        settings = self.settings
        return self._candidates + bool(settings.start_is_candidate and settings.validation_count)

    @property
    def seconds(self) -> dict[str, float]:
        """Wall time, by phase."""
        settings, gpus, card = self.settings, self.hardware.gpus, self.hardware.card
        prompt, replies = self.lengths.prompt, self.lengths.replies
        start = speed.engine_start_seconds(self.shape)
        training = self.steps * self.step_seconds
        saves = training // (60 * settings.save_minutes)
        exports = (self._candidates + self._exports + 1) * self._export_bytes
        phases = {
            "start": 2 * start,
            "steps": training,
            "saves": (saves * self.checkpoint_bytes + exports) / speed.DISK_BYTES_PER_SECOND,
        }
        if settings.validation_count:
            rounds = math.ceil(self._exports / gpus)
            count = settings.validation_count / max(1, gpus // self._exports)
            answering = speed.generation_seconds(self.shape, card, count, prompt, replies)
            phases["validation"] = rounds * (start + answering)
        if isinstance(settings, GrpoSettings) and settings.searches_for_hard_problems:
            count = self.examples * settings.hard_rollouts / gpus  # As if every problem were hard.
            searching = speed.generation_seconds(self.shape, card, count, prompt, replies)
            phases["hard_problems"] = start + searching
        return phases

    @property
    def disk_bytes(self) -> float:
        """The most at any time. The last checkpoint goes only when the next one is whole."""
        count = self._candidates
        training = 2 * self.checkpoint_bytes + (count - 1) * self._snapshot_bytes
        exports_all = self.settings.validation_count or self.settings.keep_candidates
        exported = self._exports if exports_all else 1
        exporting = count * self._snapshot_bytes + (exported + 1) * self._export_bytes
        tokens = self.examples * (self.lengths.prompt + fmean(self.lengths.replies))
        start = self.shape.stored_bytes * self.shape.parameters
        return start + max(training, exporting) + (0 if self.is_grpo else 4 * tokens)

    @property
    def kept_bytes(self) -> float:
        """Once the run is complete."""
        return self._export_bytes * (1 + self._exports * self.settings.keep_candidates)

    @property
    def host_bytes(self) -> float:
        """On the first node, which holds the most."""
        shape, hardware, settings = self.shape, self.hardware, self.settings
        ranks = min(hardware.gpus, hardware.gpus_per_node)
        mapped = shape.stored_bytes * shape.parameters
        # A rank copies what it cannot use in the file's type, and its part of a checkpoint.
        narrowed = shape.stored_bytes > 2 and (self.has_reference or settings.keeps_frozen_narrow)
        copies = 2 * shape.parameters * narrowed + 4 * self.trained * settings.use_peft
        saving = 0 if hardware.sharding == "ddp" else self.checkpoint_bytes / hardware.gpus
        training = ranks * (copies + saving) + self._snapshot_bytes
        merging = 6 * shape.parameters if settings.use_peft else self._export_bytes
        exporting = min(ranks, self._exports) * merging
        return ranks * 2 * _PROCESS_BYTES + mapped + max(training, exporting)


def rollout_sample(solver: Sequence[float], budget: int, knows_format: bool) -> list[float]:
    """The lengths of a model's replies. One that has not learned the format often never stops."""
    like_solver = [min(length, budget) for length in solver]
    return like_solver if knows_format else [*like_solver, *[budget] * len(solver)]
