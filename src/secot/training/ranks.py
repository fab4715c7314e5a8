"""What the ranks of one job do together, besides training.

They meet through torch's key-value store and not through collectives. NCCL ends a job whose rank
waits longer than its time-out, and tokenizing, loading or searching may rightly take longer.
"""

import itertools
import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar
from unittest.mock import patch

from secot.errors import Interrupted, UserError, one_line
from secot.files import Row
from secot.models.devices import has_gpu

T = TypeVar("T")

_PATIENCE = timedelta(days=14)
_LAUNCHER_VARIABLES = re.compile(
    r"ACCELERATE_|FSDP_|TORCHELASTIC_|MASTER_|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
)
_store: Any = None
_meeting_numbers = itertools.count()


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0))


@contextmanager
def joined(seconds: float) -> Iterator[None]:
    """Let the ranks meet within the block. Fail soon, with names, if one never starts."""
    global _store
    if world_size() == 1:
        yield
        return
    import torch.distributed as dist

    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    hosts = rank() == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    patience = timedelta(seconds=seconds)
    try:
        _store = dist.TCPStore(
            address, port, None, hosts, patience, wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError:
        raise UserError(f"rank {rank()} cannot reach rank 0 at {address}:{port}") from None
    here, gone = _new_keys(), _new_keys()
    _store.set(here[rank()], "")
    try:
        _store.wait(here, patience)
    except dist.DistError:
        missing = ", ".join(str(n) for n, key in enumerate(here) if not _store.check([key]))
        raise UserError(f"rank {missing} did not start within {seconds:g} seconds") from None
    try:
        yield
    finally:
        with suppress(dist.DistError):
            _store.set(gone[rank()], "")
            if hosts:  # The store ends with this process, and others may still be reading.
                _store.wait(gone, timedelta(seconds=10))


def _new_keys() -> list[str]:
    attempt, meeting = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), next(_meeting_numbers)
    return [f"secot/{attempt}/{meeting}/{number}" for number in range(world_size())]


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Each rank works, and then has the results of all as JSON gives them, or the first error."""
    if world_size() == 1:
        return [work()]
    keys, outcome = _new_keys(), dict[str, Any]()
    try:
        outcome["result"] = work()
    except UserError as error:
        outcome["error"] = str(error)
    except Interrupted as error:
        outcome["interrupted"] = str(error)
    except BaseException as error:
        outcome["error"] = f"rank {rank()} failed: {one_line(error)}"
        raise
    finally:
        _store.set(keys[rank()], json.dumps(outcome))
    _store.wait(keys, _PATIENCE)
    outcomes = [json.loads(value) for value in _store.multi_get(keys)]
    for key, kind in (("error", UserError), ("interrupted", Interrupted)):
        if message := next((each[key] for each in outcomes if key in each), None):
            raise kind(message)
    return [each["result"] for each in outcomes]


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does the work. Every rank gets its result, or its error."""
    results: list[Any] = on_every_rank(work if rank() == 0 else lambda: None)
    return results[0]


def wait() -> None:
    on_every_rank(lambda: None)


def on_any_rank(device: Any, *flags: bool) -> list[bool]:
    """A collective, for ranks that are in step."""
    if world_size() == 1:
        return list(flags)
    import torch

    votes = torch.tensor(flags, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(votes)
    return [bool(vote) for vote in votes.tolist()]


@contextmanager
def outside_the_job() -> Iterator[None]:
    """Engines that start in this block cannot mistake the launcher's variables for their own."""
    kept = {key: value for key, value in os.environ.items() if not _LAUNCHER_VARIABLES.match(key)}
    with patch.dict(os.environ, kept, clear=True):
        yield


def own_engine() -> Row:
    """Engine settings for work that this rank does alone, on its own GPU.

    The engine gets a process of its own, so all its memory comes back when it ends.
    """
    if not has_gpu():
        return {"shard_launcher": "env"} if world_size() > 1 else {}
    number = int(os.environ.get("LOCAL_RANK", 0))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    devices = visible.split(",") if visible else []
    device = devices[number % len(devices)] if devices else number
    return {"shard_launcher": shlex.join(["env", f"CUDA_VISIBLE_DEVICES={device}"])}
