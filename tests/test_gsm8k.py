import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, SUMS, graded, gsm8k_source, public, refused, rows, run, save

from secot.tasks import grade, load_task, read_problems
from secot.tasks.reading.numbers import read_number
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

TASK = load_task("gsm8k")
COT = TraceFormat(trace="cot").resolve(TASK)


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("<answer>$1,000.00</answer> Hope that helps!", None),
        ("<answer>\n1000 dollars.\n</answer>", None),
        ("so\n#### 1,000\nmore text", None),
        ("so\nA: 1000", None),
        (r"<answer>\boxed{1000}</answer>", None),
        ("<answer>1001</answer>", "wrong value"),
        ("<answer>-1000</answer>", "wrong value"),
        ("<answer>1000 or 999</answer>", "unparsable"),
        ("<answer>1000 million</answer>", "wrong value"),
        ("<answer>10*100</answer>", "unparsable"),
        ("It is 1000.", None),
        pytest.param(f"<answer>{'9' * 10**5}</answer>", "unparsable", id="huge"),
    ],
)
def test_spellings(text, failure):
    assert (
        grade(TASK, TASK.parse({"question": "?", "answer": "#### 1000"}), text).failure == failure
    )


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "${:,}.00", "{} eggs"]))
def test_a_number_is_read_in_any_spelling(number, spelling):
    assert read_number(spelling.format(number)) == number


def test_all_gold_solutions_are_right_and_none_is_when_off_by_one():
    files = [public(f"gsm8k/{split}.jsonl") for split in ("train", "test")]
    problems = [problem for file in files for _, problem in read_problems(TASK, file)]
    assert len(problems) == 8792
    for problem in problems:
        assert grade(TASK, problem, problem.answer).failure is None
        assert grade(TASK, problem, gold_completion(TASK, problem, COT)).failure is None
        assert TASK.check(problem, str(read_number(problem.result) + 1)).failure == "wrong value"


def test_the_checker_agrees_with_openais_labels():
    for row in rows(public("gsm8k/example_model_solutions.jsonl")):
        answer = row["ground_truth"].replace("\nA:", "\n####")
        problem = TASK.parse({"question": row["question"], "answer": answer})
        solutions = [value for value in row.values() if isinstance(value, dict)]
        verdicts = [grade(TASK, problem, s["solution"]).failure is None for s in solutions]
        assert verdicts == [solution["is_correct"] for solution in solutions]


@pytest.mark.parametrize("ours", [True, False])
def test_the_audit_finds_the_line_whose_arithmetic_is_wrong(ours):
    problem = TASK.parse(SUMS[3])
    text = (gold_completion(TASK, problem, COT) if ours else problem.answer).replace("10", "11")
    mistake = graded(TASK, problem, text)["mistake"]
    assert (mistake["step"], mistake["kind"], mistake["detail"]) == (
        2,
        "wrong arithmetic",
        "12-2 is 10",
    )


def test_search_traces_need_a_proposer(tmp_path):
    source = gsm8k_source(tmp_path / "source")
    refused("add --proposer", "data", task="gsm8k", task_options=source, out=tmp_path / "out")


def test_a_malformed_problem_is_named(tmp_path):
    problems = save(tmp_path / "p.jsonl", [SUMS[0], {"question": "?", "answer": "many"}])
    refused(
        "row 2: .*####", "data", task="gsm8k", trace="cot", problems=problems, out=tmp_path / "out"
    )


def test_working_in_a_column_of_its_own_gives_the_steps(tmp_path):
    problems = ROOT / "tests/cases/gsm8k-solution-column.jsonl"
    out = run("data", task="gsm8k", trace="cot", problems=problems, out=tmp_path)
    [row] = rows(out / "train.jsonl")
    assert row["problem"]["answer"] == rows(problems)[0]["solution"]
    assert "Step 2\nThat leaves 24 - 5 = 19." in row["completion"][0]["content"]
    with pytest.raises(ValueError, match="the solution ends in '19', not in '20'"):
        TASK.parse(rows(problems)[0] | {"answer": 20})


def test_an_answer_saved_as_a_float_is_exact_and_has_no_working(tmp_path):
    problems = ROOT / "tests/cases/gsm8k-float-answer.jsonl"
    out = run("data", task="gsm8k", trace="direct", problems=problems, out=tmp_path)
    [row] = rows(out / "train.jsonl")
    assert row["completion"][0]["content"] == "<answer>\n24000006\n</answer>"
    assert not TASK.has_working(TASK.parse(row["problem"]))
    assert TASK.has_working(TASK.parse(SUMS[0]))


@pytest.mark.parametrize("answer", [float("nan"), True, "3 + 4 = 7", "She has 7", "#### 7 or 8"])
def test_a_label_is_never_guessed_at(answer):
    with pytest.raises(ValueError, match="answer must"):
        TASK.parse({"question": "?", "answer": answer})


def test_steps_are_refused_where_a_file_has_no_working(tmp_path):
    problems = ROOT / "tests/cases/gsm8k-float-answer.jsonl"
    refused(
        "row 1: .*no working", "data", task="gsm8k", trace="cot", problems=problems, out=tmp_path
    )
