"""A model's way from its file onto the ranks.

Each rank maps the file into memory, so a node holds the weights once, however many ranks it has.
A rank then takes its shard, and only that is widened to float32. Left to itself, accelerate widens
the whole model on every rank first: 240 GiB on a node for 8B parameters.
"""

import os
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType
from accelerate.utils.fsdp_utils import fsdp2_apply_ac, fsdp2_prepare_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy


def prepare_accelerate() -> None:
    """Call this once the trainer's config exists, and before any model loads."""
    if os.environ.get("ACCELERATE_USE_FSDP") != "true":
        return
    # With this option, transformers gives all ranks but one a whole model of zeros.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    # On CPUs, accelerate would run DDP in silence. This sends it down the branch that GPUs take.
    state = PartialState()
    if state.distributed_type == DistributedType.MULTI_CPU:
        state.distributed_type = DistributedType.MULTI_GPU


def all_ranks(device_type: str) -> Any:
    return init_device_mesh(device_type, (dist.get_world_size(),), mesh_dim_names=("shards",))


def shard(model: Any, plugin: Any, compute_dtype: Any, mesh: Any) -> None:
    """Apply FSDP2 as accelerate does, with the weights in the type that they have."""
    # accelerate would also sum the ranks' gradients in bfloat16.
    param_dtype = None if compute_dtype == torch.float32 else compute_dtype
    plugin.mixed_precision_policy = MixedPrecisionPolicy(param_dtype, torch.float32)
    accelerator = SimpleNamespace(
        state=SimpleNamespace(fsdp_plugin=plugin),
        mixed_precision="no",
        device=torch.device(mesh.device_type),
        is_main_process=dist.get_rank() == 0,
        torch_device_mesh=mesh,
        parallelism_config=SimpleNamespace(fsdp_dim_names=mesh.mesh_dim_names),
    )
    plugin.set_auto_wrap_policy(model)
    if plugin.activation_checkpointing and model.training:
        fsdp2_apply_ac(accelerator, model)
    fsdp2_prepare_model(accelerator, model)


def compute_dtype(args: Any) -> Any:
    return torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32


def shard_if_asked(trainer: Any, model: Any) -> None:
    accelerator = trainer.accelerator
    if accelerator.is_fsdp2:
        plugin = accelerator.state.fsdp_plugin
        shard(model, plugin, compute_dtype(trainer.args), all_ranks(accelerator.device.type))


def settle(trainer: Any, keep_frozen_narrow: bool) -> None:
    """Shard a new trainer's model, and give its weights the type in which they are trained."""
    shard_if_asked(trainer, trainer.model)
    if trainer.accelerator.is_fsdp2:
        # Otherwise every rank holds all gradients, unsharded, until the step's last micro-batch.
        trainer.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
    # DeepSpeed keeps a narrow model, and makes its own float32 shards.
    narrow_zero = trainer.is_deepspeed_enabled and compute_dtype(trainer.args) != torch.float32
    if not (keep_frozen_narrow or narrow_zero):
        trainer.model.float()


def gathered(parameter: Any) -> Any:
    """The whole value of a parameter that FSDP2 or ZeRO may have sharded."""
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter)
    whole = parameter.detach()
    return whole.full_tensor() if hasattr(whole, "full_tensor") else whole
