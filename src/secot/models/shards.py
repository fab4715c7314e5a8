"""Several engines as one. Each runs in a process of its own, on this node or through a launcher.

They talk in JSON lines over standard input and output, so no port is opened. A prompt always goes
to the same shard, which keeps it in that shard's prefix cache.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from secot.errors import UserError
from secot.models.engine import Engine, EngineSettings, Query, Request, Scores, open_engine


class ShardedEngine(Engine):
    def __init__(self, model: str, settings: EngineSettings) -> None:
        own = set(EngineSettings.model_fields) - EngineSettings.speed_knobs
        launcher = shlex.split(settings.shard_launcher or "")
        command = [*launcher, sys.executable, "-m", __name__, model]
        self.workers = [
            subprocess.Popen(
                [*command, settings.model_dump_json(include=own)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | extra,
            )
            for extra in ([{}] * settings.shards if launcher else _local_devices(settings))
        ]
        try:
            self.name, self.context = [self._receive(n) for n in range(settings.shards)].pop()
        except UserError:
            self.close()
            raise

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

    def _spread(self, verb: str, jobs: Sequence[Request | Query]) -> list[Any]:
        homes = [hash(job.prompt) % len(self.workers) for job in jobs]
        for shard, worker in enumerate(self.workers):
            share = [job for job, home in zip(jobs, homes, strict=True) if home == shard]
            with suppress(BrokenPipeError):  # Reading from the shard reports its end.
                print(json.dumps([verb, share]), file=worker.stdin, flush=True)
        answers = [iter(self._receive(shard)) for shard in range(len(self.workers))]
        return [next(answers[home]) for home in homes]

    def _generate(self, requests: Sequence[Request]) -> list[Sequence[int]]:
        return self._spread("generate", requests)

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return [Scores(*scores) for scores in self._spread("score", queries)]

    def close(self) -> None:
        for worker in self.workers:
            worker.terminate()
        for worker in self.workers:
            with suppress(BrokenPipeError):
                worker.communicate()


def _local_devices(settings: EngineSettings) -> list[dict[str, str]]:
    import torch

    if not torch.cuda.is_available():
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


def _serve(model: str, settings: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must stay out of the channel.

    def send(result: Any, **more: str) -> None:
        print(json.dumps({"secot": result, **more}), file=channel, flush=True)

    try:
        with open_engine(model, EngineSettings.model_validate_json(settings)) as engine:
            send([engine.name, engine.context])
            for line in sys.stdin:
                verb, rows = json.loads(line)
                kind: Any = Request if verb == "generate" else Query
                jobs = [kind(*(tuple(v) if isinstance(v, list) else v for v in r)) for r in rows]
                send(getattr(engine, verb)(jobs))
    except UserError as error:
        send(None, error=str(error))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
