"""Several engines as one. Each runs in a process of its own, on this node or through a launcher.

They talk in JSON lines over standard input and output, so no port is opened. A prompt always goes
to the same shard, which keeps it in that shard's prefix cache.
"""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from secot.engines.base import Choice, DraftRecord, Engine, Query, Request, Scores
from secot.engines.settings import EngineSettings
from secot.errors import UserError
from secot.models.devices import has_gpu


class ShardedEngine(Engine):
    def __init__(self, model: str, settings: EngineSettings) -> None:
        own = set(EngineSettings.model_fields) - EngineSettings.speed_settings
        launcher = shlex.split(settings.shard_launcher or "")
        command = [*launcher, sys.executable, "-m", "secot.engines.shard_worker", model]
        environments = [_step_memory()] * settings.shards if launcher else _local_devices(settings)
        self.workers = [
            subprocess.Popen(
                [*command, settings.model_dump_json(include=own)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | extra,
            )
            for extra in environments
        ]
        try:
            self._roll_call(settings.shard_start_seconds)
            greetings = [self._receive(shard) for shard in range(settings.shards)]
            self.name, self.context, self.packs = greetings[0]
        except UserError:
            self.close()
            raise

    def _roll_call(self, seconds: float) -> None:
        """A shard speaks before it loads anything. A launcher may wait for resources for ever."""
        errors: list[UserError] = []

        def listen(shard: int) -> None:
            try:
                self._receive(shard)
            except UserError as error:
                errors.append(error)

        listeners = [
            threading.Thread(target=listen, args=(shard,), daemon=True)
            for shard in range(len(self.workers))
        ]
        deadline = time.monotonic() + seconds
        for listener in listeners:
            listener.start()
        for listener in listeners:
            listener.join(max(0, deadline - time.monotonic()))
        if errors:
            raise errors[0]
        if silent := [str(shard) for shard, each in enumerate(listeners) if each.is_alive()]:
            raise UserError(
                f"shard {', '.join(silent)} did not start within {seconds:g} seconds; the launcher "
                "may be waiting for GPUs, CPUs or memory that the other shards hold"
            )

    def _receive(self, shard: int) -> Any:
        output = self.workers[shard].stdout
        assert output is not None
        for line in output:
            if line.startswith('{"secot": '):
                message = json.loads(line)
                if "error" in message:
                    raise UserError(message["error"])
                return message["secot"]
        raise UserError(f"shard {shard} ended with status {self.workers[shard].wait()}; see above")

    def _send(self, shard: int, verb: str, jobs: Sequence[Request | Query | Choice]) -> None:
        with suppress(BrokenPipeError):  # Reading from the shard reports its end.
            print(json.dumps([verb, jobs]), file=self.workers[shard].stdin, flush=True)

    def _spread(self, verb: str, jobs: Sequence[Request | Query | Choice]) -> list[Any]:
        homes = [hash(job.prompt) % len(self.workers) for job in jobs]
        for shard in range(len(self.workers)):
            share = [job for job, home in zip(jobs, homes, strict=True) if home == shard]
            self._send(shard, verb, share)
        answers = [iter(self._receive(shard)) for shard in range(len(self.workers))]
        return [next(answers[home]) for home in homes]

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        sent = requests if self.packs else [request._replace(draft=()) for request in requests]
        return self._spread("generate", sent)

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return [Scores(*scores) for scores in self._spread("score", queries)]

    def _choose(self, choices: Sequence[Choice]) -> list[Sequence[float]]:
        return self._spread("choose", choices)

    def drafted(self) -> DraftRecord:
        total = DraftRecord()
        for shard in range(len(self.workers)):
            self._send(shard, "drafted", [])
            total += DraftRecord(**self._receive(shard))
        return total

    def close(self) -> None:
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            assert worker.stdin is not None
            with suppress(BrokenPipeError):
                worker.stdin.close()
            worker.wait()


def _step_memory() -> dict[str, str]:
    """Where Slurm tracks memory, a step takes all of its node's, and the next step waits for it.

    With zero, as in `srun --mem 0`, the steps of a job share its memory.
    """
    by_share = {"SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU"} & os.environ.keys()
    return {"SLURM_MEM_PER_NODE": "0"} if "SLURM_JOB_ID" in os.environ and not by_share else {}


def _local_devices(settings: EngineSettings) -> list[dict[str, str]]:
    import torch

    if not has_gpu():
        threads = max(1, torch.get_num_threads() // settings.shards)
        return [{"OMP_NUM_THREADS": str(threads)}] * settings.shards
    every = ",".join(map(str, range(torch.cuda.device_count())))
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
    each = settings.vllm_args.get("tensor_parallel_size", 1)
    if len(devices) < settings.shards * each:
        raise UserError(f"shards: {settings.shards} shards need more than {len(devices)} GPUs")
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(devices[shard * each : (shard + 1) * each])}
        for shard in range(settings.shards)
    ]
