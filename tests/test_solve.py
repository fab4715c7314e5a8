import io
import json
import sys

import pytest
from support import ROOT, SUMS, WORLD, graded, refused, rows, run, save

from secot.errors import UserError
from secot.records.evaluation import Sample
from secot.reporting.terminal import Shown, ViewSettings, print_sample
from secot.tasks import load_task
from secot.tasks.typed import read_typed, task_of_text
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

sys.path.append(str(ROOT))
GRID = load_task("gridworld")
FACTS = "Sam is a cat. Cats are furry."


@pytest.fixture
def solve(monkeypatch, capsys, tmp_path):
    """Type a problem into `secot solve`, in an empty folder, and return what it prints."""
    monkeypatch.chdir(tmp_path)

    def typed(text, **settings):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        capsys.readouterr()
        run("solve", "-", **settings)
        return capsys.readouterr().out

    return typed


@pytest.mark.parametrize("text", [".#G\n...\nSO.", "\n . # g\r\n . . .\r\n\ts o .\r\n\r\n"])
def test_a_typed_map_is_its_world(text):
    assert task_of_text(text, "") == "gridworld"
    assert GRID.dump(read_typed(GRID, text, "").problem) == WORLD


@pytest.mark.parametrize(
    ("text", "name", "row", "has_verdict"),
    [
        ("4 9 10 13\n", "game24", {"numbers": [4, 9, 10, 13]}, True),
        ("4, 6", "game24", {"numbers": [4, 6]}, True),
        (json.dumps({"problem": WORLD}, indent=2), "gridworld", WORLD, True),
        ("What is 2 + 3?", "gsm8k", {"question": "What is 2 + 3?"}, False),
        ('{"question": "What is 2 + 3?"}', "gsm8k", {"question": "What is 2 + 3?"}, False),
        ("What is 2 + 3?\n#### 5", "gsm8k", {"answer": "#### 5"}, True),
        (json.dumps(SUMS[0]), "gsm8k", SUMS[0], True),
        (f"{FACTS}\nTrue or false: Sam is furry.", "prontoqa", {"answer": "True"}, True),
        (f"{FACTS} true or false? Sam is not furry.", "prontoqa", {"answer": "False"}, True),
        (f"{FACTS} True or false: Sam is red.", "prontoqa", {"question": FACTS}, False),
        ("Some cats or dogs bark. True or false: Sam barks.", "prontoqa", {}, False),
    ],
)
def test_typed_text_finds_its_task_and_problem(text, name, row, has_verdict):
    assert task_of_text(text, "") == name
    typed = read_typed(load_task(name), text, "")
    dumped = typed.task.dump(typed.problem)
    assert dumped.items() >= row.items()
    assert (typed.no_verdict is None) == has_verdict
    assert has_verdict or "answer" not in dumped


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("gridworld", "S.\n.G.", "row 2 of the map has 3 cells"),
        ("gridworld", "S.x\n..G", "row 1 of the map has 'x'"),
        ("gridworld", "SS\n.G", "needs one S, and has 2"),
        ("gridworld", "S#G", "unsolvable"),
        ("gridworld", "[1, 2]", "one JSON object"),
        ("game24", "1 1 1 1", "unsolvable"),
        ("prontoqa", "Is Sam furry?", "True or false:"),
        ("prontoqa", '{"question": "Sam is a cat."}', "lacks the key 'query'"),
        ("examples.jugs:Jugs", "3 5 4", "JSON object"),
    ],
)
def test_a_bad_problem_is_refused_with_its_cause(name, text, cause):
    with pytest.raises(UserError, match=f"^here: .*{cause}"):
        read_typed(load_task(name), text, "here")


@pytest.mark.parametrize("trace", ["cot", "se-cot-tree"])
def test_solve_gives_the_text_of_eval_and_writes_nothing(solve, trained, data, tmp_path, trace):
    model, known = trained(trace), rows(data(trace) / "train.jsonl")[0]["problem"]
    budget = {"model": model, "max_new_tokens": 400}
    solved = [json.loads(solve(json.dumps(known), json=True, **budget))]
    solved += [json.loads(solve("\ufeff.#g\r\n...\r\nso.\r\n", json=True, **budget))]
    shown = solve(json.dumps(known), **budget)
    assert list(tmp_path.iterdir()) == []
    problems = save(tmp_path / "problems.jsonl", [known, WORLD])
    evaluated = rows(run("eval", problems=problems, out=tmp_path / "e", **budget) / "samples.jsonl")
    for key in ("problem", "completion", "correct", "mistake"):
        assert [row[key] for row in solved] == [row[key] for row in evaluated]
    assert " G " in shown.splitlines()[0]
    assert "\ncorrect\n" in shown
    assert "the model was trained on this problem" in shown


def test_solve_refuses_what_it_cannot_pose(solve, trained):
    model = trained("cot")
    for text, cause in [("S" + "." * 6 + "G", "no token for"), (" \n", "holds no problem")]:
        with pytest.raises(UserError, match=cause):
            solve(text, model=model)
    refused("pipe it in", "solve", "4 9 10 13", model=model)


def test_any_model_takes_an_open_question_or_a_users_task(solve, base):
    few = {"model": base, "max_new_tokens": 4}
    for question in ("What is 2 + 3?", f"{FACTS} True or false: Sam is red."):
        row = json.loads(solve(question, json=True, **few))
        assert (row["correct"], row["fits"], "answer" in row["problem"]) == (None, None, False)
    shown = solve('{"small": 3, "large": 5, "goal": 4}', task="examples.jugs:Jugs", **few)
    assert "Measure 4 litres" in shown


def test_an_open_question_is_shown_without_a_verdict(capsys):
    task, problem, why = read_typed(load_task("gsm8k"), "What is 2 + 3?", "")
    sample = Sample.of(graded(task, problem, "2+3=<<2+3=6>>6\n<answer>6</answer>"))
    print_sample(Shown(task, problem, sample, None), ViewSettings(), [], why)
    shown = capsys.readouterr().out
    assert "no verdict: the question came without an answer" in shown
    assert "wrong arithmetic" in shown
    assert "correct" not in shown


@pytest.fixture
def show(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def shown(row, **settings):
        run("show", save(tmp_path / "rows.jsonl", [row]), **settings)
        return capsys.readouterr().out

    return shown


def test_show_leads_with_the_search_and_marks_what_was_due(show):
    gold = gold_completion(GRID, GRID.parse(WORLD), TraceFormat(marked=True).resolve(GRID))
    text = (
        gold[: gold.index("Step 3")] + "Step 3\nup\n(1, 1)[SEP2]\ndown\n(1, 3)[SEP2]\nleft\n(2, 2)"
    )
    shown = show({"problem": WORLD, "completion": text + "[SEP2]\nright\n(0, 2)[SEP2][SEP3]"})
    assert [line.rstrip() for line in shown.splitlines()[:4]] == [
        "2  x [#] G",
        "1  .  ?  +",
        "0  S  O (?)",
        "   0  1  2",
    ]
    assert "first mistake at step 3: dead cell expanded" in shown


@pytest.mark.parametrize("side", [20, 30, 60])
def test_a_large_world_fits_80_columns_and_its_trace_is_shortened(show, side):
    world = WORLD | {"world_size_x": side, "world_size_y": side, "goal": [side - 1, side - 1]}
    gold = gold_completion(GRID, GRID.parse(world), TraceFormat().resolve(GRID))
    lines = show(world).splitlines()
    assert max(map(len, lines[: side + 2])) <= 80
    assert len(lines) < side + 40
    reply = lines[lines.index("Reply:") + 1 :]
    [note] = [line for line in reply if line.endswith("characters left out; --full shows all]")]
    kept = len("\n".join(line for line in reply if line != note))
    assert kept + int(note[1:].split()[0].replace(",", "")) == len(gold)


def test_show_gives_all_or_a_chosen_context(show):
    world = WORLD | {"world_size_x": 9}
    gold = gold_completion(GRID, GRID.parse(world), TraceFormat().resolve(GRID))
    assert gold in show(world, full=True)
    at = gold.index("up\n(2, 0)")
    wrong = {"problem": world, "completion": gold.replace("up\n(2, 0)", "up\n(7, 7)", 1)}
    assert f"]\n{gold[at - 20 : at]}>>> up\n(7, 7)[SEP1] <<<" in show(wrong, context=20)


def test_a_task_without_a_picture_is_drawn_as_a_tree(show):
    jugs = {"small": 2, "large": 3, "goal": 1}
    assert show(jugs, task="examples.jugs:Jugs").splitlines()[:4] == [
        "* 0 0",
        "|- pour -> 0 0  (seen before)",
        "|- empty -> 0 0  (seen before)",
        "* fill -> 2 0",
    ]
    short, full = (show({"numbers": [4, 9, 10, 13]}, full=full) for full in (False, True))
    assert "more branches; --full shows all" in short
    assert "--full" not in full
    assert "= 24 -> 24  (goal)" in short
    trace = "<think>\nStep 1\n4 + 6 = 11[SEP1][SEP3]\n</think>\n<answer>4 + 6</answer>"
    wrong = show({"problem": {"numbers": [4, 6]}, "completion": trace})
    assert "<<< first mistake" in wrong.splitlines()[1]
