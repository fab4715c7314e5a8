import base64
import csv
import json
import re
import shlex
import shutil

import pytest
import yaml
from browser import chromium
from support import ROOT, WORLD, document, refused, rows, run, save

from secot.evaluation.settings import EvalSettings
from secot.flags import parse_arguments
from secot.records.checkpoint import Checkpoint, Course, LogPoint, Training, ValidationPoint
from secot.records.evaluation import Summary
from secot.reporting import checks, findings
from secot.reporting.charts import Point, curves
from secot.reporting.commands import command_line, study_file
from secot.reporting.comparison import compare
from secot.reporting.results import Method, Result
from secot.reporting.tables import Estimate, Table
from secot.study.design import read_design
from secot.tasks import load_task
from secot.traces.format import TraceFormat
from secot.traces.replay import replay

HOSTILE = "=1+1 </script><img src=x onerror=\"document.title='run'\"> $\\bad{x}_% |"


def scored(out, problems, right, name=None, task="gridworld"):
    """Saved answers, of which those at the places in `right` are the gold ones."""
    answers = [
        row if place in right else row | {"completion": f"\U0001f600{HOSTILE}<answer>left</answer>"}
        for place, row in enumerate(rows(problems))
    ]
    file = save(out.with_suffix(".jsonl"), answers)
    return run("score", task=task, answers=file, out=out, **({"name": name} if name else {}))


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
            scored(folder / "b", worlds, range(5), HOSTILE),
            scored(folder / "a", worlds, range(35), "good"),
        )
        run("report", *inputs, out=folder / "report", failures=6)

    return once("page", write) / "report"


def table(folder, name):
    with (folder / f"tables/{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_csv_holds_numbers_and_text_stays_text(page):
    best, other = table(page, "gridworld-success")
    assert (best["method"], best["mix"], best["mix n"]) == ("good", "0.875", "40")
    assert float(best["mix low"]) == pytest.approx(0.739, abs=1e-3)
    assert other["method"] == "'" + HOSTILE
    assert float(table(page, "gridworld-differences")[0]["mix"]) == 0.75
    latex = (page / "tables/gridworld-success.tex").read_text()
    assert r"\$\textbackslash{}bad\{x\}\_\% \textbar{}" in latex
    assert r"\</script\>\<img" in (page / "tables/gridworld-success.md").read_text()
    loss = Table("t", "T", ["pair", "gap"], [["a", Estimate(-0.25, -0.5, 0.0, "points")]])
    assert loss.files()["csv"].decode().splitlines()[1] == "a,-0.25,-0.5,0"


def test_the_papers_figures_keep_their_label_in_every_export(page):
    for suffix in ("csv", "md", "tex"):
        text = (page / f"tables/gridworld-published.{suffix}").read_text()
        assert "published for Llama-3-8B, not measured here" in text
        assert ("0.765" if suffix == "csv" else "76.5") in text


def test_the_page_holds_every_file_as_a_download_and_needs_no_other(page):
    text = (page / "report.html").read_text()
    offered = dict(re.findall(r'download="([^"]+)" href="data:[^,]+,([^"]*)"', text))
    files = [*page.glob("tables/*"), *page.glob("figures/*")]
    assert {"gridworld-success.png", "gridworld-by-size.pdf"} <= {file.name for file in files}
    for file in files:
        assert base64.b64decode(offered[file.name]) == file.read_bytes()
    assert not re.findall(r'(?:src|href)="(?!data:|#)', text)
    assert "<img" not in text


def test_a_wide_and_long_table_is_dealt_out_to_several_tabulars():
    cells = [[f"method {n}", *[Estimate(0.5, 0.25, 0.75)] * 9] for n in range(50)]
    latex = Table("t", "T", ["method", *"abcdefghi"], cells).files()["tex"].decode()
    tabulars = latex.split(r"\begin{tabular}")[1:]
    assert all(each.count(r"\\") <= 41 and each.index("@{}}") <= 10 for each in tabulars)
    assert latex.count(r"50.0\%") == 450
    main = Table("t", "T", ["method", *"abcd"], [["se-cot-tree", *[Estimate(1, 0.9, 1)] * 4]])
    assert main.files()["tex"].count(b"begin{tabular}") == 1


@pytest.mark.parametrize("costs", [(300, 310), (26, 750), (1, 90_000)])
def test_a_logarithmic_axis_has_several_labels(costs):
    [axes] = curves({str(cost): [Point(cost, 0.5)] for cost in costs}, "tokens", log="x").axes
    low, high = axes.get_xlim()
    assert 2 <= sum(low <= tick <= high for tick in axes.get_xticks()) <= 8


def trained(folder, label, trace="cot", validation=(), losses=(), examples=None, **facts):
    """The evaluation in `folder`, as if it were of a model with this course of training."""
    summary = Summary.read(folder)
    origin = summary.origin.but(format=TraceFormat(trace=trace), **facts)
    points = [
        ValidationPoint(step=step, count=100, rate=rate, low=rate - 0.1, high=rate + 0.1)
        for step, rate in enumerate(validation, 1)
    ]
    sizes = dict.fromkeys(("steps", "parameters", "parameters_on_rank_0", "examples_per_step"), 8)
    course = Course(seconds_in_last_attempt=1, backend="", compute_dtype="", **sizes)
    curve = [LogPoint(step=step, loss=loss) for step, loss in enumerate(losses)]
    procedure = summary.procedure.but(
        checkpoint=Checkpoint(
            origin=origin, method=label, seed=0, validation=points, examples=examples
        ),
        training=Training(command="sft", settings={}, course=course, curve=curve),
    )
    return Method(label, [Result(folder, label, summary.but(origin=origin, procedure=procedure))])


@pytest.fixture(scope="module")
def levels(once):
    """Evaluations that solve nothing, the training range, and everything."""

    def write(folder):
        data = run(
            "data", task="gridworld", trace="direct", count=150, split="test", out=folder / "d"
        )
        sides = [
            max(row["problem"]["world_size_x"], row["problem"]["world_size_y"])
            for row in rows(data / "test.jsonl")
        ]
        for name, limit in (("nothing", 0), ("inside", 10), ("all", 20)):
            right = [place for place, side in enumerate(sides) if side <= limit]
            scored(folder / name, data / "test.jsonl", right)

    return once("levels", write)


def sentences(*methods):
    comparison = compare(methods, lambda origin: None)
    return list(findings.findings(comparison)), " ".join(findings.cautions(comparison))


def test_models_that_have_not_learned_are_not_called_alike(levels):
    untrained = [trained(levels / "nothing", name, name) for name in ("se-cot", "cot")]
    found, _ = sentences(*untrained)
    assert found[0].startswith("No model has learned its training range")
    assert "not clearly" not in " ".join(found)
    learned = [trained(levels / "inside", name, name) for name in ("se-cot", "cot")]
    assert "not clearly different from cot" in sentences(*learned)[0][0]


def test_the_winner_comes_first_with_what_qualifies_it(levels):
    winner = trained(levels / "all", "tree", "se-cot-tree", augmentations=["there are decoys"])
    found, cautions = sentences(trained(levels / "nothing", "search", "se-cot"), winner)
    assert found[0].startswith("Outside the training range, tree solves 100.0%")
    for words in ("search has not learned", "tree was augmented", "are decoys", "rest on one seed"):
        assert words in cautions


def test_a_poor_score_gets_its_likely_cause(levels):
    falling, flat = [8, 4, 2, 1], [8, 2, 2, 2]
    assert checks.diagnosis(trained(levels / "all", "m")) is None
    assert "--max_steps" in checks.diagnosis(trained(levels / "nothing", "m", losses=falling))
    rising = trained(levels / "nothing", "m", validation=(0.1, 0.4), losses=flat)
    assert "still improving" in checks.diagnosis(rising)
    stuck = trained(levels / "nothing", "m", losses=flat, from_scratch=True)
    assert "levelled off, so try a pretrained model" in checks.diagnosis(stuck)
    repeating = trained(levels / "nothing", "m", validation=(0.2, 0.1), losses=falling, examples=8)
    assert "seen before, so try more examples" in checks.diagnosis(repeating)
    assert "does not carry that" in checks.diagnosis(trained(levels / "inside", "m"))
    cramped = trained(levels / "inside", "m")
    cramped.samples[:] = [
        s.but(conditions=s.conditions.but(fits=s.correct)) for s in cramped.samples
    ]
    assert "ran out of room" in checks.diagnosis(cramped)


def test_what_an_old_folder_does_not_record_is_unknown():
    folder = ROOT / "tests/format-1/eval"
    method = Method("old", [Result(folder, None, Summary.read(folder))])
    assert checks.augmentations(method, load_task("gridworld")) is None
    assert "250" in checks.augmentations(method, load_task("gridworld", {"decoys": 250}))[0]
    assert checks.convergence(method).answer == checks.learning(method).answer == "unknown"


def test_a_command_gives_its_settings_back_and_no_secret():
    values = {"model": "a b", "out": "o", "splits": ["test", "20x20"], "sizes": {"20x20": 3}}
    settings = EvalSettings.of(values | {"tot": {"breadth": 2}, "draft": False})
    words = shlex.split(command_line("eval", settings.stored()))
    assert parse_arguments(EvalSettings, words[2:], "") == settings
    assert "--chunk" not in words
    secrets = {"server": "http://me:hush@localhost/v1?key=hush", "vllm_args": {"hf_token": "hush"}}
    assert "hush" not in command_line("eval", values | secrets)


def test_the_study_file_on_the_page_is_the_study(tmp_path):
    design = read_design(ROOT / "configs/studies/pope.yaml", None, {})
    record = {"command": "study", "status": "complete", "inputs": {}, "versions": {}}
    record |= {"settings": design.stored(), "results": [["m", "steps/e"]], "format_version": 2}
    (tmp_path / "run.json").write_text(json.dumps(record))
    (tmp_path / "again.yaml").write_text(study_file(tmp_path / "steps/e"))
    assert yaml.safe_load((tmp_path / "again.yaml").read_text())["title"] == design.title
    assert read_design(tmp_path / "again.yaml", None, {}) == design
    assert study_file(tmp_path / "steps/other") is None


def test_only_seeds_of_one_method_on_the_same_problems_are_joined(worlds, tmp_path):
    for seed, right in enumerate((10, 20, 30)):
        summary = scored(tmp_path / f"runs/{seed}", worlds, range(right), "m") / "summary.json"
        summary.write_text(json.dumps(document(summary) | {"model_hash": str(seed)}))
    scored(tmp_path / "runs/twin-a", worlds, range(4), "twin")
    scored(tmp_path / "runs/twin-b", worlds, range(8), "twin")
    other = save(tmp_path / "other.jsonl", [{"problem": WORLD, "completion": ""}])
    scored(tmp_path / "runs/z", other, (), "m")
    out = run("report", tmp_path / "runs", failures=0, out=tmp_path / "report")
    assert [float(row["mix"]) for row in table(out, "gridworld-seeds")] == [
        0.25,
        0.5,
        0.75,
        0.5,
        0.25,
    ]
    assert [row["method"] for row in table(out, "gridworld-success")] == [
        "m",
        "twin (twin-b)",
        "twin (twin-a)",
    ]
    assert table(out, "gridworld-2-success")[0]["mix n"] == "1"


def test_a_set_of_problems_is_named_by_the_option_that_sets_it_apart(worlds, tmp_path):
    for place, family in enumerate(("tree", "loops")):
        file = save(tmp_path / f"{family}.jsonl", [rows(worlds)[place]])
        options = {"task": "gridworld", "task_options": {"family": family}, "name": "m"}
        run("score", answers=file, out=tmp_path / "runs" / family, **options)
    for place, name in enumerate(("first", "second"), 2):
        file = save(tmp_path / f"{name}.jsonl", [rows(worlds)[place]])
        run("score", answers=file, task="gridworld", name=name, out=tmp_path / "runs" / name)
    out = run("report", tmp_path / "runs", failures=0, out=tmp_path / "report")
    text = (out / "report.html").read_text()
    assert "gridworld, family tree, for second" in text
    assert "gridworld, family loops" in text and "problem set 2" not in text


def test_a_data_set_is_not_a_result(worlds, tmp_path):
    refused("is from `secot data`", "report", worlds.parent, out=tmp_path)


HELPERS = """
window.$ = selector => document.querySelector(selector);
window.all = selector => [...document.querySelectorAll(selector)];
window.set = (element, value, event) => {
  element.value = value;
  element.dispatchEvent(new Event(event, {bubbles: true}));
};
window.choose = (name, value) => set($(`select[name=${name}]`), value, "change");
window.cells = name => ($(`.player .picture .${name}`).getAttribute("d").match(/M/g) ?? []).length;
all(".more").forEach(each => each.open = true);
"""


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def opened(tab, folder, width=1280, theme="light"):
    tab.open(folder / "report.html", width, theme)
    tab.value(HELPERS)
    return tab.value


@pytest.mark.slow
@pytest.mark.parametrize(("width", "theme"), [(390, "dark"), (1280, "light")])
def test_the_page_is_readable(tab, page, width, theme):
    value = opened(tab, page, width, theme)
    assert value("document.title") == "secot report"
    assert value("document.documentElement.scrollWidth") <= width
    height = "parseFloat(text.style.fontSize) * text.ownerSVGElement.getScreenCTM().a"
    assert min(value(f"all('.chart text').map(text => {height})")) >= 10
    assert value("getComputedStyle($('.scroll td')).position") == "sticky"
    assert value("all('.scroll').some(each => each.scrollWidth > each.clientWidth)") == (
        width < 400
    )
    for selector, part in (("body", "color"), (".chart text", "fill")):
        colour = value(f"getComputedStyle($('{selector}')).{part}")
        assert (int(re.search(r"\d+", colour)[0]) > 128) == (theme == "dark")


@pytest.mark.slow
def test_the_viewer_plays_the_search_that_python_replays(tab, page, worlds):
    value = opened(tab, page)
    place = int(re.search(r"row (\d+)", value("$('.verdict').textContent"))[1]) - 1
    row, task = rows(worlds)[place], load_task("gridworld")
    text = row["completion"][0]["content"]
    played = replay(task, task.parse(row["problem"]), text, TraceFormat().resolve(task))
    for index in (0, 1, len(played.frames) // 2):
        value(f"set($('.player input'), {index}, 'input')")
        frame, search = played.frames[index], played.after(index)
        assert value("$('.trace .now').textContent") == text[frame.start : frame.end]
        assert value("[cells('explored'), cells('frontier')]") == [
            len(search.explored),
            len(search.frontier),
        ]
        assert value("$('.player .route').getAttribute('d').split('L').length") == len(search.path)
    value("$('[name=play]').click()")
    advances = (
        "new Promise(done => new MutationObserver(done).observe($('.status'), {childList: true}))"
    )
    assert value(f"{advances}.then(() => Number($('.player input').value))") == index + 1


@pytest.mark.slow
def test_every_choice_shows_a_sample_and_methods_stand_side_by_side(tab, page):
    value = opened(tab, page)
    for method in (0, 1):
        value(f"choose('method', {method})")
        for outcome in value("all('[name=outcome] option').map(each => each.value)"):
            value(f"choose('outcome', {json.dumps(outcome)})")
            assert value("all('.player').length") == 1
    value("choose('outcome', 'failed'); choose('other', 0)")
    assert value("all('.verdict b').map(each => each.textContent)") == [HOSTILE, "good"]
    assert HOSTILE in value("$('.trace').textContent")
    assert value("$('.trace .wrong').textContent") in "<answer>left</answer>"
    assert value("document.title") == "secot report"


@pytest.mark.slow
@pytest.mark.parametrize("imported", [True, False])
def test_a_task_without_a_picture_is_drawn_as_a_tree(tab, tmp_path, imported):
    task = "examples.jugs:Jugs"
    data = run("data", task=task, count=6, split="test", out=tmp_path / "data") / "test.jsonl"
    answers = scored(tmp_path / "scored", data, range(5), task=task)
    named = {"task": [task]} if imported else {}
    value = opened(tab, run("report", answers, out=tmp_path / "report", **named))
    row = rows(data)[int(re.search(r"row (\d+)", value("$('.verdict').textContent"))[1]) - 1]
    moves = value("all('.node.path small').map(each => each.textContent)")
    assert moves == load_task(task).find_answer(row["completion"][0]["content"]).split()
    assert (f"--task {task}" in value("$('.viewer > .note').textContent")) != imported
