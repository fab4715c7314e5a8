"""`secot eval --engine chat`, against a faulty server of our own and a real `vllm serve`."""

import json
import re
import shlex
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import (
    ROOT,
    SUMS,
    document,
    execute,
    gsm8k_source,
    program,
    refused,
    rows,
    run,
    save,
    vllm_server,
    words,
)

from secot import cli
from secot.engines import chat
from secot.errors import UserError

KEY = "sk-not-a-real-key"


def reply(text, ending="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": ending}]}


def solve(body):
    bags = int(re.search(r"(\d+) bags", body["messages"][-1]["content"])[1])
    return reply(f"**Answer:** {3 * bags - 2}")


@contextmanager
def serving(answer):
    """The URL of a server whose status and JSON come from `answer`, and the bodies that it got."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/chat/completions"
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            body["authorization"] = self.headers["Authorization"]
            status, value = answer(body)
            if status:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(value).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(chat, "_PAUSES", (0, 0, 0))
    monkeypatch.setenv("SECOT_API_KEY", KEY)
    return {
        "engine": "chat",
        "model": "their/model",
        "task": "gsm8k",
        "task_options": gsm8k_source(tmp_path),
        "out": tmp_path / "out",
    }


def test_busy_and_broken_answers_are_tried_again_within_the_concurrency(options):
    tries, under_way, most = Counter(), [], []

    def answer(body):
        under_way.append(1)
        most.append(len(under_way))
        time.sleep(0.01)
        under_way.pop()
        tries[question := body["messages"][-1]["content"]] += 1
        return {1: (429, {}), 2: (None, None), 3: (503, {})}.get(tries[question]) or solve(body)

    with serving(answer) as (url, bodies):
        summary = document(run("eval", server=url, concurrency=2, **options) / "summary.json")
    assert (summary["correct"], len(bodies), max(most)) == (6, 24, 2)
    assert {(body["temperature"], body["authorization"]) for body in bodies} == {
        (0, f"Bearer {KEY}")
    }
    assert (summary["seen_in_training"], summary["cannot_fit"]) == (None, None)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ((401, {"error": f"the key {KEY} is wrong"}), r"401.*the key \[key\] is wrong"),
        ((200, {"error": "no"}), "answered 200"),
        ((200, {"choices": []}), "answered 200"),
        ((200, {"choices": [{"finish_reason": "stop"}]}), "no whole answer"),
        (reply("4", "abort"), "no whole answer"),
        ((503, {}), "answered 503"),
    ],
)
def test_a_failure_is_one_line_and_no_answer_is_paid_for_twice(options, fault, cause):
    settings = options | {"method": "self-consistency", "samples": 3, "concurrency": 1}
    with serving(lambda body: solve(body) if len(first) <= 7 else fault) as (url, first):
        refused(cause, "eval", server=url, **settings)
    with serving(solve) as (url, second):
        out = run("eval", server=f"{url}/v1/chat/completions", **settings)
    assert len({body["seed"] for body in first[:7] + second}) == 7 + len(second) == 18
    assert [row["calls"] for row in rows(out / "samples.jsonl") if row["correct"]] == [3] * 6
    assert not any(KEY in path.read_text() for path in out.iterdir())


def test_the_record_holds_what_was_sent_and_never_the_key(options):
    changes = {"temperature": None, "max_completion_tokens": 50}
    with serving(lambda body: reply(f"So 4, says {KEY}", "content_filter")) as (url, bodies):
        out = run("eval", server=url, chat_args=changes, **options)
    summary = document(out / "summary.json")
    assert not {"temperature", "max_tokens"} & bodies[0].keys()
    assert (summary["decoding"]["temperature"], summary["max_new_tokens"]) == (None, 50)
    assert summary["cut_off"]["rate"] == 1
    assert not any(KEY in path.read_text() for path in out.iterdir())


def test_a_refused_prompt_is_named_and_can_be_counted(options):
    def answer(body):
        return (400, {"error": "filtered"}) if "37 bags" in str(body) else solve(body)

    with serving(answer) as (url, bodies):
        refused("test-2: .*filtered", "eval", server=url, **options)
        run("eval", server=url, **options | {"refused": "count"})
    assert [row["failure"] for row in rows(options["out"] / "samples.jsonl")].count("cut off") == 1
    assert len(bodies) == 7


def test_a_study_takes_the_name_of_a_served_model(options, tmp_path):
    study = {
        "tasks": {"gsm8k": {"task_options": options["task_options"]}},
        "models": {"theirs": {"path": "their-model"}},
        "methods": {
            "chat": {"from": "base", "eval": {"engine": "chat", "server": "http://127.0.0.1:9"}}
        },
    }
    run("study", save(tmp_path / "study.yaml", [study]), dry_run=True, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_a_server_that_hangs_is_named(options):
    with serving(lambda body: time.sleep(0.5) or (None, None)) as (url, _):
        refused("timed out", "eval", server=url, timeout_seconds=0.1, **options)


def test_examples_reasoning_and_cut_off_replies(options):
    def answer(body):
        status, value = solve(body)
        value["choices"][0]["message"]["reasoning"] = "Count."
        value["choices"][0]["finish_reason"] = "length" if body["seed"] % 2 else "stop"
        return status, value

    settings = {"shots": 2, "method": "pass@k", "samples": 4, "max_new_tokens": 50}
    settings["chat_args"] = {"top_p": None, "reasoning_effort": "low"}
    with serving(answer) as (url, bodies):
        out = run("eval", server=url, **settings, **options)
    example = bodies[0]["messages"][1]["content"]
    assert "That leaves" in example and "think>" not in example
    assert (bodies[0]["max_tokens"], bodies[0]["reasoning_effort"], "top_p" in bodies[0]) == (
        50,
        "low",
        False,
    )
    attempts = [attempt for row in rows(out / "samples.jsonl") for attempt in row["attempts"]]
    assert Counter(a["failure"] for a in attempts) == Counter(
        "cut off" if b["seed"] % 2 else None for b in bodies
    )
    assert attempts[0]["completion"].startswith("<think>\nCount.\n</think>\n**Answer")


def test_what_needs_tokens_is_refused_with_the_reason(options, trained):
    options |= {"server": "http://127.0.0.1:9"}
    refused("log-probabilities", "probe", **options)
    refused("log-probabilities", "eval", method="tot", **options)
    refused("no tokenizer", "eval", budget_ratio=2, **options)
    tree = {"model": trained("se-cot-tree"), "task": "gridworld", "task_options": {}}
    refused("tree mode", "eval", **options | tree)
    with pytest.raises(UserError, match="SECOT_API_KEY") as error:
        run("eval", **options | {"server": f"http://me:{KEY}@127.0.0.1:9"})
    assert KEY not in str(error.value)


def test_it_needs_neither_torch_nor_a_tokenizer(options):
    with serving(solve) as (url, _):
        script = (
            f"import sys; from secot import cli; cli.run({words('eval', server=url, **options)});"
            "assert not {'torch', 'transformers'} & set(sys.modules)"
        )
        assert "100.0%" in execute([sys.executable, "-c", script]).stdout


@pytest.mark.slow
def test_the_examples_in_the_docs_run(base, tmp_path, monkeypatch):
    import pyarrow
    import pyarrow.parquet
    from test_adapters import save_adapter
    from test_own_traces import distilled

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    save(tmp_path / "distilled.jsonl", distilled())
    gsm8k_source(tmp_path / "gsm8k")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(SUMS), "train.parquet")
    (tmp_path / "my-model").symlink_to(base)
    save_adapter(base, tmp_path / "my-adapter")
    page = (ROOT / "docs/your-own.md").read_text().replace("\\\n", "")
    with serving(solve) as (url, _):
        for command in re.findall("^secot (.*)", page, re.MULTILINE):
            cli.run(shlex.split(command.replace("http://127.0.0.1:8000", url)))
    assert document(tmp_path / "runs/chat/summary.json")["correct"] == 6
    assert [document(path)["status"] for path in tmp_path.glob("runs/*/run.json")] == [
        "complete"
    ] * 9
    names = {}
    exec(re.search("```python(.*?)```", page, re.DOTALL)[1], names)
    whole = [
        names["sft"].processing_class.decode(ids) for ids in names["sft"].train_dataset["input_ids"]
    ]
    assert ["</answer>" in text.rpartition("</think>")[2] for text in whole] == [True] * 4


@pytest.mark.slow
def test_a_real_chat_model_gets_the_same_verdicts_as_in_process(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    easy = [{"question": f"What is {n} + 2?", "answer": f"#### {n + 2}"} for n in range(2, 6)]
    options = {"model": model, "task": "gsm8k", "max_new_tokens": 40}
    options["problems"] = save(tmp_path / "problems.jsonl", easy + SUMS[:2])
    small = {"max_model_len": 512, "kv_cache_memory_bytes": 2**28}
    with vllm_server(model, *(f"--{key}={value}" for key, value in small.items())) as url:
        run("eval", engine="chat", server=url, out=tmp_path / "chat", **options)
    execute(program("eval", engine="vllm", vllm_args=small, out=tmp_path / "vllm", **options))
    keys = ("completion", "correct", "failure", "prompt_tokens", "completion_tokens")
    by_chat, in_process = (
        [[row[key] for key in keys] for row in rows(tmp_path / name / "samples.jsonl")]
        for name in ("chat", "vllm")
    )
    assert by_chat == in_process
    assert {row[1] for row in by_chat} == {True, False}
