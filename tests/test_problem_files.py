"""Problems from Parquet, from a Hub that the test serves, and from JSON under either suffix."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pyarrow
import pyarrow.parquet
import pytest
from support import SUMS, WORLD, execute, refused, rows, run, save

from secot.files import load_rows
from secot.tasks import load_task, source_hashes

PUZZLES = [{"numbers": [1, 1, 4, 6]}, {"numbers": [4, 9, 10, 13]}]


def parquet(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_struct_array(pyarrow.array(values))
    pyarrow.parquet.write_table(table, path)
    return path


@pytest.mark.parametrize(
    ("task", "problems"),
    [
        ("gsm8k", SUMS[:3]),
        ("game24", PUZZLES),
        ("game24", [{"problem": json.dumps(puzzle)} for puzzle in PUZZLES]),
        ("gridworld", [{"id": "named", "problem": WORLD}, {"problem": WORLD | {"wall": []}}]),
    ],
)
def test_parquet_gives_the_same_data_as_jsonl(task, problems, tmp_path):
    files = save(tmp_path / "p.jsonl", problems), parquet(tmp_path / "p.parquet", problems)
    built = [
        run("data", task=task, trace="cot", problems=file, out=tmp_path / file.suffix[1:])
        for file in files
    ]
    assert rows(built[0] / "train.jsonl") == rows(built[1] / "train.jsonl")
    assert len(rows(built[0] / "train.jsonl")) == len(problems)


def test_a_bad_row_or_a_bad_parquet_file_is_named(tmp_path):
    file = parquet(tmp_path / "p.parquet", [PUZZLES[0], {"numbers": [1, 1, 1, 1]}])
    refused(
        "p.parquet, row 2: .*unsolvable", "data", task="game24", problems=file, out=tmp_path / "a"
    )
    file.write_bytes(file.read_bytes()[:-20])
    refused("p.parquet as Parquet", "data", task="game24", problems=file, out=tmp_path / "b")


def test_a_source_may_be_a_copy_of_the_hubs_folder(tmp_path):
    parquet(tmp_path / "main/train-00000-of-00002.parquet", SUMS[:5])
    parquet(tmp_path / "main/train-00001-of-00002.parquet", SUMS[5:30])
    parquet(tmp_path / "main/test-00000-of-00001.parquet", SUMS[30:])
    task = load_task("gsm8k", {"source": str(tmp_path)})
    assert task.split_sizes() == {"train": 27, "validation": 3, "test": 10}
    assert len(source_hashes(task, draws=True)) == 3


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(PUZZLES),
        "\ufeff\r\n" + json.dumps(PUZZLES, indent=2).replace("\n", "\r\n"),
        "\n".join(map(json.dumps, PUZZLES)),
    ],
)
def test_a_list_and_lines_are_read_under_either_suffix(text, suffix, tmp_path):
    (file := tmp_path / f"p{suffix}").write_bytes(text.encode())
    assert load_rows(file) == PUZZLES


class Hub(BaseHTTPRequestHandler):
    """The parts of the Hub's API that reading one data set, me/sums, uses."""

    COMMIT = "c" * 40

    def answer(self):
        path = unquote(urlsplit(self.path).path)
        files = self.server.files
        if path.startswith("/datasets/me/sums/resolve/"):
            return files.get(path.split("/", 6)[6])
        if not path.startswith("/api/datasets/me/sums"):
            return None
        entries = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        entries.append({"type": "directory", "path": "main", "oid": self.COMMIT})
        if "/tree/" in path:
            folder = "".join(path.split("/", 7)[7:])
            found = [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]
            if not folder and "recursive=true" in self.path.lower():
                found = entries
        elif "/paths-info/" in path:
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in entries if entry["path"] in asked]
        else:
            siblings = [{"rfilename": name} for name in files]
            found = {"id": "me/sums", "sha": self.COMMIT, "siblings": siblings}
        return json.dumps(found).encode()

    def do_GET(self):
        body = self.answer()
        self.send_response(404 if body is None else 200)
        if body is None:
            known = "/me/sums" in self.path
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
---
"""
READER = """
import json, sys
from pathlib import Path

def loopback_only(event, arguments):
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1"

sys.addaudithook(loopback_only)
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # The Hub's viewer is another host.

from secot.errors import UserError
from secot.files import file_hash
from secot.tasks import load_task, read_problems, source_hashes

def read(task, name):
    try:
        return [row for row, _ in read_problems(load_task(task), Path(name))]
    except UserError as error:
        return str(error)

sums = "hf://datasets/me/sums"
from secot.data.build import DataSettings, build_data
build = {"task": "gsm8k", "trace": "cot", "problems": f"{sums}/main/test", "out": sys.argv[1]}
build_data(DataSettings.of(build))
whole = load_task("gsm8k", {"source": f"{sums}/main"})
print(json.dumps({
    "split": read("gsm8k", f"{sums}/main/test"),
    "pinned": read("gsm8k", f"{sums}@{'c' * 40}/test"),
    "file": read("gsm8k", f"{sums}/main/test-00000-of-00001.parquet"),
    "table": read("game24", f"{sums}/24.csv"),
    "sizes": [whole.split_sizes(), load_task("gsm8k", {"source": "me/sums"}).split_sizes()],
    "hashes": source_hashes(whole, draws=True),
    "hash": file_hash(Path(f"{sums}/main/test")),
    "errors": [
        read("gsm8k", name)
        for name in (sums, f"{sums}/main/dev", f"{sums}/no.jsonl", "hf://datasets/no/such/test")
    ],
    "torch": "torch" in sys.modules,
}))
"""


@pytest.mark.slow
def test_a_hub_data_set_is_read_without_torch(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {
        "README.md": CARD.encode(),
        "24.csv": b"Rank,Puzzles\n1,1 1 4 6\n",
        "main/train-00000-of-00001.parquet": parquet(tmp_path / "a", SUMS[:30]).read_bytes(),
        "main/test-00000-of-00001.parquet": parquet(tmp_path / "b", SUMS[30:]).read_bytes(),
    }
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
    environment |= {"HF_HOME": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
    environment |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        found = execute([sys.executable, "-c", READER, tmp_path / "out"], env=environment).stdout
    finally:
        server.shutdown()
        server.server_close()
    found = json.loads(found.splitlines()[-1])
    assert [row["problem"] for row in rows(tmp_path / "out/train.jsonl")] == SUMS[30:]
    assert found["split"] == found["pinned"] == found["file"] == SUMS[30:]
    assert found["table"][0]["numbers"] == "1 1 4 6"
    assert found["sizes"] == [{"train": 27, "validation": 3, "test": 10}] * 2
    assert found["hash"] == found["hashes"]["source test"] != found["hashes"]["source train"]
    causes = ("name one split", 'Unknown split "dev"', "cannot fetch", "cannot load no/such")
    for cause, error in zip(causes, found["errors"], strict=True):
        assert cause in error
    assert not found["torch"]
