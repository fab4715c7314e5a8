import csv
import json
import os
import re
import shutil

import pytest
from support import WORLD, document, execute, refused, rows, run, save

HOSTILE = "=1+1 </script><img src=x onerror=\"document.title='run'\"> $\\bad{x}_% |"


def scored(out, problems, right, name=None):
    """Saved answers, of which those at the places in `right` are the gold ones."""
    answers = [
        row if place in right else row | {"completion": f"{HOSTILE}<answer>left</answer>"}
        for place, row in enumerate(rows(problems))
    ]
    file = save(out.with_suffix(".jsonl"), answers)
    return run("score", task="gridworld", answers=file, out=out, **({"name": name} if name else {}))


@pytest.fixture(scope="module")
def worlds(once):
    return (
        once("worlds", lambda out: run("data", task="gridworld", count=40, split="test", out=out))
        / "test.jsonl"
    )


@pytest.fixture(scope="module")
def page(once, worlds):
    def write(folder):
        inputs = (
            scored(folder / "a", worlds, range(35), "good"),
            scored(folder / "b", worlds, range(5), HOSTILE),
        )
        run("report", *inputs, out=folder / "report", failures=6)

    return once("page", write) / "report"


def table(folder, name):
    with (folder / f"tables/{name}.csv").open() as file:
        return list(csv.reader(file))


def test_tables_hold_the_figures_and_keep_text_as_text(page):
    success = table(page, "gridworld-success")
    assert success[1][:2] == ["good", "87.5% (73.9 to 94.5)"]
    assert success[2][0] == "'" + HOSTILE
    assert table(page, "gridworld-differences")[1][1].lstrip("'").startswith("+75.0 (")
    assert (
        r"\$\textbackslash{}bad\{x\}\_\% \textbar{}"
        in (page / "tables/gridworld-success.tex").read_text()
    )
    assert r"\</script\>\<img" in (page / "tables/gridworld-success.md").read_text()
    assert "76.5%" in str(table(page, "gridworld-published"))
    for name in ("success", "by-size", "by-complexity", "lengths"):
        assert (page / f"figures/gridworld-{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (page / f"figures/gridworld-{name}.pdf").read_bytes().startswith(b"%PDF")
    text = (page / "report.html").read_text()
    assert "11 of 40 failures" in text
    assert not re.findall(r'(?:src|href)="(?!data:|#)', text)


CHECK = """<script>onload = () => {
  const shown = () => document.querySelectorAll(".card:not([hidden])").length, all = shown();
  const choice = document.querySelector("select");
  choice.value = "good"; choice.dispatchEvent(new Event("change", {bubbles: true}));
  document.body.textContent = JSON.stringify({title: document.title, all, good: shown(),
    broken: [...document.images].filter(image => !image.naturalWidth).length,
    grids: document.querySelectorAll("svg[role=img] .start").length,
    overflow: document.documentElement.scrollWidth > innerWidth});
}</script>"""


@pytest.mark.slow
@pytest.mark.parametrize("width", [500, 1300])
def test_the_page_works_in_chromium(page, tmp_path, width):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    (tmp_path / "page.html").write_text((page / "report.html").read_text() + CHECK)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom".split()
    )
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", f"--window-size={width},900"]
    dom = execute([chromium, *flags, (tmp_path / "page.html").as_uri()]).stdout
    found = json.loads(re.search(r"<body>(\{.*\})", dom)[1])
    assert found == {
        "title": "secot report",
        "all": 11,
        "good": 5,
        "broken": 0,
        "grids": 11,
        "overflow": False,
    }


def test_only_seeds_of_one_method_on_the_same_problems_are_joined(worlds, tmp_path):
    for seed, right in enumerate((10, 20, 30)):
        summary = scored(tmp_path / f"runs/{seed}", worlds, range(right), "m") / "summary.json"
        summary.write_text(json.dumps(document(summary) | {"model_hash": str(seed)}))
    scored(tmp_path / "runs/twin-a", worlds, range(4), "twin")
    scored(tmp_path / "runs/twin-b", worlds, range(8), "twin")
    other = save(tmp_path / "other.jsonl", [{"problem": WORLD, "completion": ""}])
    scored(tmp_path / "runs/z", other, (), "m")
    out = run("report", tmp_path / "runs", failures=0, out=tmp_path / "report")
    assert table(out, "gridworld-seeds")[1][:2] == ["m", "50.0 ± 25.0 (25.0, 50.0, 75.0)"]
    assert [row[0] for row in table(out, "gridworld-success")[1:]] == [
        "m",
        "twin (twin-a)",
        "twin (twin-b)",
    ]
    assert table(out, "gridworld-2-success")[0][1] == "mix (n = 1)"


def test_a_data_set_is_not_a_result(worlds, tmp_path):
    refused("is from `secot data`", "report", worlds.parent, out=tmp_path)
