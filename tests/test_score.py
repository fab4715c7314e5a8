import pytest
from support import WORLD, document, refused, rows, run, save

RIGHT = "<answer>up right right up</answer>"
WIDE = WORLD | {"world_size_x": 12}


def test_cut_off_unparsable_and_wrong_answers_are_counted_apart(tmp_path):
    answers = [
        {"problem": WORLD, "completion": RIGHT},
        {"problem": WIDE, "completion": [{"role": "assistant", "content": RIGHT}], "id": "mine"},
        {"problem": WORLD, "completion": "<answer>up</answer>"},
        {"problem": WORLD, "completion": "no idea"},
        {"problem": WORLD, "completion": "<think>", "finish_reason": "length"},
    ]
    out = run(
        "score", task="gridworld", answers=save(tmp_path / "a.jsonl", answers), out=tmp_path / "one"
    )
    samples, summary = rows(out / "samples.jsonl"), document(out / "summary.json")
    assert [row["failure"] for row in samples] == [
        None,
        None,
        "missed the goal",
        "unparsable",
        "cut off",
    ]
    assert samples[1]["id"] == "mine"
    assert [summary[key]["correct"] for key in ("wrong", "unparsable", "cut_off")] == [1, 1, 1]
    counts = {name: (f["correct"], f["count"]) for name, f in summary["figures"].items()}
    assert counts == {"mix": (2, 5), "inside": (1, 4), "outside": (1, 1), "hardest": (0, 0)}
    again = run("score", task="gridworld", answers=out / "samples.jsonl", out=tmp_path / "two")
    assert document(again / "summary.json") == summary


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"problem": {}}', "lacks the key 'completion'"),
        ("{", "not valid JSON"),
        pytest.param("[" * 10**5, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, line, cause):
    answers = save(tmp_path / "a.jsonl", [{"problem": WORLD, "completion": RIGHT}])
    answers.write_text(answers.read_text() + line)
    refused(f"row 2: .*{cause}", "score", task="gridworld", answers=answers, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_show_draws_the_mistake_and_keeps_text_from_steering_the_terminal(tmp_path, capsys):
    row = {"problem": WORLD, "completion": "\x1b[2J[bold]<answer>up right up</answer>"}
    run("show", save(tmp_path / "a.jsonl", [row]))
    shown = capsys.readouterr().out
    assert " . [#] G" in shown
    assert "first mistake at step 3: hit a wall" in shown
    assert r"\x1b[2J[bold]" in shown
    refused("fewer than 2 rows", "show", tmp_path / "a.jsonl", row=2)


def test_show_writes_the_trace_of_a_bare_problem(tmp_path, capsys):
    run("show", save(tmp_path / "p.jsonl", [{"numbers": [4, 6]}]))
    assert "4 * 6 = 24[SEP4]" in capsys.readouterr().out
