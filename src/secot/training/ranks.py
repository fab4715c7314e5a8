"""What the ranks of one job do together, besides training."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from secot.errors import UserError

T = TypeVar("T")


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def roll_call(seconds: float) -> Any:
    """Fail soon, with names, if a rank is missing. Hold the result until the job's group is up."""
    if world_size() == 1:
        return None
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    keys = [f"secot/{attempt}/{number}" for number in range(world_size())]
    patience = timedelta(seconds=seconds)
    try:
        store = dist.TCPStore(
            address, port, None, hosts, patience, wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError:
        raise UserError(f"rank {rank()} cannot reach rank 0 at {address}:{port}") from None
    store.set(keys[rank()], "here")
    try:
        store.wait(keys, patience)
    except dist.DistError:
        missing = ", ".join(str(n) for n, key in enumerate(keys) if not store.check([key]))
        raise UserError(f"rank {missing} did not start within {seconds:g} seconds") from None
    return store


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does the work. Every rank gets its result, or its `UserError`."""
    if world_size() == 1:
        return work()
    if not dist.is_initialized():
        raise UserError("several processes were launched, but accelerate did not join them")
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except UserError as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    if outcome[1]:
        raise UserError(outcome[1])
    return outcome[0]


def on_any_rank(device: Any, *flags: bool) -> list[bool]:
    if world_size() == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.int32, device=device)
    dist.all_reduce(votes)
    return [bool(vote) for vote in votes.tolist()]


def gathered(parameter: Any) -> Any:
    """The whole value of a parameter that FSDP2 or ZeRO may have sharded."""
    if hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
        from deepspeed.utils import safe_get_full_fp32_param

        return safe_get_full_fp32_param(parameter)
    return (
        parameter.detach().full_tensor()
        if hasattr(parameter, "full_tensor")
        else parameter.detach()
    )
