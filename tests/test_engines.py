"""One contract for every engine, checked against stock transformers."""

import json
import shutil
from collections import Counter
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import exp
from random import Random
from threading import Event, Thread

import pytest
from support import SMALL, document, free_port, plain_logprobs, refused, rows, run, vllm_server

from secot.decoding.driver import drive
from secot.decoding.stepper import Stepper
from secot.decoding.thoughts import VALUES
from secot.engines import server_engine
from secot.engines.base import Choice, Query, Request
from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings
from secot.errors import UserError
from secot.models.codec import Codec
from secot.search.tree import Branch
from secot.tasks import load_task
from secot.tasks.base import user
from secot.traces.format import TraceFormat

slow = pytest.mark.slow
ENGINES = [
    "transformers",
    *(pytest.param(name, marks=slow) for name in ("vllm", "server", "shards")),
]


@pytest.fixture(scope="module")
def model(trained, once):
    """A trained model whose generation config would spoil any engine that obeyed it."""

    def plant(folder):
        shutil.copytree(trained("se-cot"), folder)
        planted = '{"repetition_penalty": 3.0, "top_k": 1, "do_sample": true, "max_new_tokens": 3}'
        (folder / "generation_config.json").write_text(planted)

    return str(once("planted", plant))


@pytest.fixture(scope="module", params=ENGINES)
def options(request, model):
    if request.param != "server":
        yield {"shards": 2} if request.param == "shards" else {"engine": request.param}
        return
    with vllm_server(model, "--no-enable-chunked-prefill") as url:
        yield {"server": url}


def test_the_contract(options, model, data):
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    codec, random = Codec.load(model), Random(0)
    table = rows(data("se-cot") / "train.jsonl")[:3] + rows(data("se-cot") / "test.jsonl")[:2]
    prompts = [codec.prompt_ids(row["prompt"]) for row in table]
    stock = AutoModelForCausalLM.from_pretrained(model, generation_config=GenerationConfig())
    with open_engine(model, EngineSettings(**options)) as engine:
        replies = engine.generate([Request(p, (), 150, codec.stop_ids) for p in prompts])
        for prompt, reply in zip(prompts, replies, strict=True):
            expected = stock.generate(
                torch.tensor([prompt]), max_new_tokens=150, eos_token_id=codec.terminator
            )
            assert list(reply) == expected[0, len(prompt) :].tolist()
        resumed = [
            Request(p, r[:40], 150 - 40, codec.stop_ids)
            for p, r in zip(prompts, replies, strict=True)
            if len(r) > 40
        ]
        assert engine.generate(resumed) == [reply[40:] for reply in replies if len(reply) > 40]

        queries = [
            Query(prompt, tuple(random.choices(range(300), k=random.randint(1, 30))), temperature)
            for prompt in prompts
            for temperature in (1, 0.7)
        ]
        expected = {query: sum(plain_logprobs(model, *query)) for query in queries}
        for order in (queries, queries[::-1], queries[3:4]):
            for query, scores in zip(order, engine.score(order), strict=True):
                assert sum(scores.logprobs) == pytest.approx(expected[query], abs=1e-3)
        assert tuple(engine.score([Query(prompts[0], replies[0])])[0].best) == replies[0]

        for prompt, found in zip(
            prompts, engine.choose([Choice(p, (7, 70, 170)) for p in prompts]), strict=True
        ):
            alone = [plain_logprobs(model, prompt, [token])[0] for token in (7, 70, 170)]
            assert found == pytest.approx(alone, abs=1e-3)

        hot = [Request(prompts[0], (), 1, (), 2, seed) for seed in range(300)]
        sampled = engine.generate(hot)
        assert engine.generate(hot[:20][::-1]) == sampled[:20][::-1]
        chance = exp(plain_logprobs(model, prompts[0], replies[0][:1], 2)[0])
        assert Counter(sampled)[replies[0][:1]] / 300 == pytest.approx(chance, abs=0.08)
        assert len(set(sampled)) > 10

        warm = [Request(p, (), 60, codec.stop_ids, 0.7, 1) for p in prompts]
        expected = engine.generate(warm)
        wrong = [(*reply[:9], 5, *reply[10:]) for reply in replies]
        for drafts in (replies, wrong, [tuple(random.choices(range(300), k=60))] * len(warm)):
            drafted = [r._replace(draft=draft) for r, draft in zip(warm, drafts, strict=True)]
            assert engine.generate(drafted) == expected
        assert (engine.drafted().accepted > 0) == engine.packs == (engine.name == "transformers")

        with pytest.raises(UserError, match="context holds 1,024"):
            engine.generate([Request((5,) * 1024, (), 1, ())])


def test_an_evaluation_is_the_same_through_every_engine(options, model, data, tmp_path):
    shared = {
        "model": model,
        "problems": data("se-cot") / "train.jsonl",
        "sizes": {"test": 4},
        "max_new_tokens": 300,
    }
    outs = [
        run("eval", out=tmp_path / "plain", draft=False, **shared),
        run("eval", out=tmp_path / "engine", **shared, **options),
    ]
    plain, through = ([row["completion"] for row in rows(out / "samples.jsonl")] for out in outs)
    assert through == plain
    summary = document(outs[1] / "summary.json")
    assert summary["correct"] >= 8 == summary["seen_in_training"]
    assert summary["decoding"]["draft"]["accepted"] > 300
    assert summary["decoding"]["repetition_penalty"] == 1


def test_probes_and_bootstrapped_traces_are_the_same_through_every_engine(options, model, tmp_path):
    if options == {"engine": "transformers"}:
        options = {"chunk": 1}
    # Shards sample as one process does. vLLM draws other samples, so those are made certain.
    temperature = 1.5 if "shards" in options else 0.1
    shared = {
        "model": model,
        "count": 3,
        "rollouts": 4,
        "max_new_tokens": 200,
        "temperature": temperature,
    }
    sides = {"one": {}, "other": options}
    probes = [
        rows(run("probe", out=tmp_path / name, **shared, **more) / "probe.jsonl")
        for name, more in sides.items()
    ]
    for one, other in zip(*probes, strict=True):
        assert one["i_eff"] == pytest.approx(other["i_eff"], abs=1e-3)
        assert one["stages"] == other["stages"]
    if "shards" in options:
        shared = {
            "task": "gridworld",
            "task_options": SMALL,
            "count": 3,
            "proposer": model,
            "step_tokens": 9,
        }
        built = [
            run("data", out=tmp_path / f"data-{name}", **shared, **more)
            for name, more in sides.items()
        ]
        assert rows(built[0] / "train.jsonl") == rows(built[1] / "train.jsonl")


def test_a_batch_that_outgrows_memory_gives_the_same_replies(model):
    from secot.engines.transformers_engine import TransformersEngine

    roomy = TransformersEngine.load(model, EngineSettings())
    requests = [Request((7,) * n, (), 400, (), 1, n) for n in range(1, 9)]
    assert TransformersEngine(roomy.model, cache_bytes=2**20).generate(requests) == roomy.generate(
        requests
    )


def test_a_server_that_is_down_is_a_clear_error(model, tmp_path):
    refused(
        "cannot use the server",
        "eval",
        model=model,
        count=1,
        server=f"http://127.0.0.1:{free_port()}",
        out=tmp_path / "out",
    )
    assert not (tmp_path / "out").exists()


@slow
def test_vllm_judges_a_state_with_one_request_that_the_prefix_cache_serves(model, monkeypatch):
    from secot.engines.vllm_engine import VllmEngine

    sent, real = [], VllmEngine._run

    def recorded(engine, jobs):
        results = real(engine, jobs)
        sent.extend(
            (options, r.num_cached_tokens) for (_, options), r in zip(jobs, results, strict=True)
        )
        return results

    monkeypatch.setattr(VllmEngine, "_run", recorded)
    task = load_task("gridworld", SMALL)
    stepper = Stepper(Codec.load(model), task, TraceFormat(trace="cot"), 1, 8)
    paths = [(Branch(move, "(1, 1)"),) for move in ("up", "down")]
    with open_engine(model, EngineSettings(engine="vllm")) as engine:
        for path in paths:
            drive(engine, [stepper.judge(user("x y " * 100), [path], "?", list(VALUES))])
    assert len(sent) == 2
    assert not any("prompt_logprobs" in options for options, _ in sent)
    assert sent[1][1] >= 128


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([(429, {}), (503, {}), (200, {"choices": [{"token_ids": [7]}]})], None),
        ([(503, {})] * 3, "answered 503"),
        ([(200, {"error": "no"})], 'answered 200: {"error'),
        ([(200, {"choices": []})], "answered 200"),
        ([(None, {})], "timed out"),
    ],
)
def test_a_faulty_server_is_tried_again_or_named(monkeypatch, answers, cause):
    class Faulty(BaseHTTPRequestHandler):
        def answer(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.answer(200, {"data": [{"id": "m"}]})

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status, body = answers.pop(0)
            self.answer(status, body) if status else released.wait(10)

    monkeypatch.setattr(server_engine, "_PAUSES", (0, 0))
    monkeypatch.setattr(server_engine, "_READ_SECONDS", 1)
    released = Event()
    with ThreadingHTTPServer(("127.0.0.1", 0), Faulty) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        engine = server_engine.ServerEngine(f"http://127.0.0.1:{server.server_port}", "m")
        try:
            with pytest.raises(UserError, match=cause) if cause else nullcontext():
                assert engine.generate([Request((1,), (), 1, ())]) == [(7,)]
        finally:
            released.set()
            server.shutdown()
    assert not answers
