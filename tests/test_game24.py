from fractions import Fraction
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import public, refused, rows, run, save

from secot.tasks import grade, load_task, read_problems
from secot.tasks.arithmetic import OPERATIONS, evaluate
from secot.traces.audit import audit
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

TASK = load_task("game24")


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        ("8/(3-8/3)", None),
        ("8 ÷ (3 - 8 / 3) = 7", None),
        ("8 * 3", "wrong numbers"),
        ("8 * 3 * 3 / 3", "wrong numbers"),
        ("33 - 8 - 8", "wrong numbers"),
        ("8 + 8 + 3 * 3", "wrong value"),
        ("8 * 8 / (3 - 3)", "division by zero"),
        ("8 * 3 ** (8 // 3)", "unparsable"),
        ("__import__('os').abort()", "unparsable"),
        pytest.param("(" * 100 + "8" + ")" * 100, "unparsable", id="deep"),
        pytest.param("9*" * 10**6, "unparsable", id="huge"),
    ],
)
def test_checker(answer, failure):
    assert grade(TASK, (3, 3, 8, 8), f"<answer>{answer}</answer>").failure == failure


def joined(parts):
    (left, a), symbol, (right, b) = parts
    symbol = "+" if (symbol, b) == ("/", 0) else symbol
    return f"({left} {symbol}{right})", OPERATIONS[symbol](a, b)


NUMBERS = st.integers(0, 13).map(lambda n: (str(n), Fraction(n)))


@given(
    st.recursive(
        NUMBERS, lambda e: st.tuples(e, st.sampled_from("+-*/"), e).map(joined), max_leaves=12
    )
)
def test_arithmetic_is_exact(expression):
    assert evaluate(expression[0])[0] == expression[1]


@given(st.text("0123456789+-*/(). e_", max_size=30))
def test_any_text_gets_a_verdict(text):
    assert TASK.check((1, 1, 1, 99), text).failure


def test_every_solvable_puzzle_is_in_one_split():
    puzzles = [p for split in ("train", "validation", "test") for p in TASK.pool(split)]
    assert len(puzzles) == len(set(puzzles)) == 1362
    assert {len(puzzle) for puzzle in TASK.pool("five-numbers")} == {5}


def test_the_public_puzzles_and_test_ranks():
    table = public("game24/24.csv")
    puzzles = [tuple(sorted(puzzle)) for _, puzzle in read_problems(TASK, table)]
    task = load_task("game24", {"source": table})
    assert task.pool("test") == puzzles[900:1000]
    assert sorted([*task.pool("train"), *task.pool("validation"), *task.pool("test")]) == sorted(
        puzzles
    )


def test_the_checker_agrees_with_all_public_labels():
    labelled = rows(public("game24/gpt4_answers.jsonl"))
    verdicts = [
        TASK.check(TASK.parse({"numbers": r["puzzle"]}), r["answer_line"]) for r in labelled
    ]
    assert [verdict.failure is None for verdict in verdicts] == [bool(r["label"]) for r in labelled]
    assert len(labelled) == 728


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    (tmp_path / "24.csv").write_bytes(
        "\ufeffMy puzzles\r\n\r\nRANK;PUZZLES\r\n1;1 1 4 6\r\n;\r\n".encode()
    )
    out = run("data", task="game24", problems=tmp_path / "24.csv", out=tmp_path / "out")
    assert [row["problem"] for row in rows(out / "train.jsonl")] == [{"numbers": [1, 1, 4, 6]}]


def test_whole_numbers_may_be_floats_or_text():
    assert TASK.parse({"numbers": [1.0, "1", 4, 6.0]}) == (1, 1, 4, 6)
    for odd in (1.5, True, None):
        with pytest.raises(ValueError, match="whole numbers"):
            TASK.parse({"numbers": [odd, 1, 4, 6]})


def test_an_unsolvable_puzzle_is_named(tmp_path):
    problems = save(tmp_path / "p.jsonl", [{"numbers": [1, 1, 4, 6]}, {"numbers": [1, 1, 1, 1]}])
    refused("row 2: .*unsolvable", "data", task="game24", problems=problems, out=tmp_path / "out")


def test_larger_numbers_are_added_to_training_alone():
    task = load_task("game24", {"train_largest": 14})
    added = set(task.pool("train")) - set(TASK.pool("train"))
    assert {max(puzzle) for puzzle in added} == {14}
    assert len(task.pool("train")) == 1200 + len(added) == task.split_sizes()["train"]
    assert all(task.pool(split) == TASK.pool(split) for split in ("validation", "test"))
    assert "14" in task.augmentations()[0]


WHOLE = load_task("game24", {"moves": "whole", "order": "shuffled"})
JUDGED = load_task("game24", {"moves": "judged", "order": "shuffled"})
MARKED = TraceFormat(marked=True, search_width=24).resolve(JUDGED)


def test_training_has_every_order_of_its_own_puzzles_and_of_no_other():
    train = set(WHOLE.pool("train"))
    puzzles = {tuple(sorted(puzzle)) for puzzle in train}
    assert train == {order for puzzle in puzzles for order in permutations(puzzle)}
    assert len(train) == WHOLE.split_sizes()["train"]
    assert puzzles <= set(TASK.pool("train"))
    assert (3, 3, 8, 8) not in puzzles


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_shuffled_split_holds_the_same_puzzles(split):
    assert [tuple(sorted(puzzle)) for puzzle in WHOLE.pool(split)] == TASK.pool(split)
    assert len(set(WHOLE.pool(split)) & set(TASK.pool(split))) < 0.2 * len(TASK.pool(split))


def test_whole_moves_are_all_moves_but_those_to_a_fraction_or_below_zero():
    for puzzle in [(0, 2, 2, 12), *WHOLE.pool("test")]:
        whole, every = (task.space(puzzle) for task in (WHOLE, TASK))
        if whole.moves(whole.root) != every.moves(every.root):
            due = {b.state for b in every.moves(every.root) if not set("-/") & set(b.state)}
            assert {branch.state for branch in whole.moves(whole.root)} == due
            assert all(WHOLE.step_mistake(branch.action) for branch in whole.moves(whole.root))


def test_a_judged_search_goes_on_from_the_first_move_that_leaves_a_way_to_24():
    trace = gold_completion(JUDGED, (9, 2, 3, 1), MARKED)
    assert "Step 1\n9 + 2 = 11\n1 3 11[SEP2]\n9 - 2 = 7\n1 3 7[SEP1][SEP3]\nStep 2" in trace
    assert JUDGED.find_answer(trace) == "((9 - 2) + 1) * 3 = 24"


@pytest.mark.parametrize("task", [WHOLE, JUDGED])
def test_a_puzzle_that_needs_a_fraction_still_has_a_trace(task):
    assert grade(task, (8, 3, 8, 3), gold_completion(task, (8, 3, 8, 3), MARKED))


@pytest.mark.parametrize(
    ("written", "kind"),
    [
        ("9 + 2 = 11\n1 3 11[SEP1]", "missed dead end"),
        ("9 - 2 = 7\n1 3 7[SEP2]\n9 * 2 = 18\n1 3 18[SEP2]", "false dead end"),
    ],
)
def test_the_audit_names_a_wrong_judgement(written, kind):
    trace = f"<think>\nStep 1\n{written}[SEP3]"
    verdict = grade(JUDGED, (9, 2, 3, 1), trace)
    assert audit(JUDGED, (9, 2, 3, 1), trace, verdict, MARKED).kind == kind
