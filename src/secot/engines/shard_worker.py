"""The process of one shard: it opens an engine, and answers the jobs on its standard input."""

import json
import os
import sys
from dataclasses import asdict
from typing import Any

from secot.engines.base import Choice, Query, Request
from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings
from secot.errors import UserError

_JOBS: dict[str, Any] = {"generate": Request, "score": Query, "choose": Choice}


def _serve(model: str, settings: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must stay out of the channel.

    def send(result: Any, **more: str) -> None:
        print(json.dumps({"secot": result, **more}), file=channel, flush=True)

    send("started")
    try:
        with open_engine(model, EngineSettings.model_validate_json(settings)) as engine:
            send([engine.name, engine.context, engine.packs])
            for line in sys.stdin:
                verb, rows = json.loads(line)
                if verb == "drafted":
                    send(asdict(engine.drafted()))
                    continue
                kind = _JOBS[verb]
                jobs = [kind(*(tuple(v) if isinstance(v, list) else v for v in r)) for r in rows]
                send(getattr(engine, verb)(jobs))
    except UserError as error:
        send(None, error=str(error))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
