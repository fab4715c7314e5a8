"""The reader of final answers, in all four tasks. The labels here are model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, SUMS, WORLD, public, rows, run

from secot.tasks import Verdict, grade, load_task
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion

CASES = ROOT / "tests/cases"
TASKS = {name: load_task(name) for name in ("gsm8k", "game24", "prontoqa", "gridworld")}
PROBLEMS = {
    "gsm8k": {"question": "Ann sells 9 rolls at $2 each. What does she take?", "answer": "#### 18"},
    "game24": {"numbers": [4, 9, 10, 13]},
    "prontoqa": rows(CASES / "prontoqa-plain-proofs.jsonl")[0]["problem"],
    "gridworld": WORLD,
}
ANSWERS = {
    "gsm8k": ("18", "19"),
    "game24": ("(10 - 4) * (13 - 9)", "(10 - 9) * (13 + 4)"),
    "prontoqa": ("false", "true"),
    "gridworld": ("up right right up", "up right right"),
}
"""A right answer and a wrong one."""


def verdict(name, reply):
    return grade(TASKS[name], TASKS[name].parse(PROBLEMS[name]), reply)


@pytest.mark.parametrize("name", ["gsm8k", "game24"])
def test_every_case_gets_its_label(name, tmp_path):
    cases = CASES / f"{name}-answers.jsonl"
    graded = rows(run("score", task=name, answers=cases, out=tmp_path) / "samples.jsonl")
    assert [(row["completion"], row["correct"]) for row in graded] == [
        (case["completion"], case["label"]) for case in rows(cases)
    ]


@pytest.mark.parametrize(
    ("name", "count", "disputed"), [("gsm8k", 113, [18, 56, 57, 1020]), ("game24", 39, [])]
)
def test_agreement_with_other_peoples_labels(name, count, disputed):
    task, replies = TASKS[name], rows(public(f"{name}/chat_endings.jsonl"))
    verdicts = [grade(task, task.parse(row["problem"]), row["completion"]) for row in replies]
    pairs = zip(replies, verdicts, strict=True)
    assert [row["idx"] for row, ours in pairs if ours.correct != row["label"]] == disputed
    assert len(replies) == count


MARKS = [
    "@",
    "<answer>**@**.</answer> Hope that helps!",
    "<answer>The answer is @.</answer>",
    "<answer>@",
    "<answer>@</answer>, between <answer> and </answer> as asked.",
    "<think>Perhaps <answer>~</answer></think>\n\n@<|im_end|>",
    "The answer is ~.</think>So it is \\(\\boxed{\\text{@}}\\).",
    "Working: ~\n\\[\n\\boxed{@}\n\\]\nLet me know if you need more or less detail.",
    "The answer is ~. Wait, that is wrong.\n\n**Final Answer:** @",
    "### Final Answer\r\n\r\n```\r\n@\r\n```",
    'FINAL ANSWER:\n"""\n@\n"""',
    '{"reasoning": "short", "answer": "@"}',
    "**Answer: @**\n\nExplanation: one might expect ~",
    "The final answer is $@$. I hope it is correct.",
    "#### 1. Think\nHere is the working.\n#### @",
    "#### @\n\nQuestion: And another?\n#### ~",
    "Let me see.\nTherefore, the result is **@**.\nI hope this helps!",
    "So it is @.\nI hope this helps! Let me know if you need one more example!",
    "So it is @.\nQuestion: And another?\nIt is ~.",
    "The answer is ~. Wait, no. The result is @.",
    "A common mistake is to say the answer is ~. The result is @.",
    "The answer is @. Wait, let me check that. Yes, it is @.",
]
NO_ANSWER = [
    "<answer>@ or ~</answer>",
    "<answer>~ or @</answer>",
    "<answer>@\n~</answer>",
    "<answer>\n~\n</answer> or <answer>\n@\n</answer>",
    "<answer>@</answer>, or maybe ~",
    "\\boxed{~} or \\boxed{@}",
    "$\\boxed{~}$, $\\boxed{@}$",
    "It is ~ or perhaps \\boxed{@}.",
    "The answer is @. Or ~.",
    "The answer is ~ or the answer is @.",
    "The answer is either @ or ~.",
    "<think>The answer is @.",
    "<think><answer>@</answer>",
    "<think>The answer is @.</think>",
    "The answer is @. <answer></answer>",
    "\\boxed{@}\n<answer>no idea</answer>",
    "Is it @?",
    "\n@\n</answer>",
    "<answer>\n@\n</ answer>",
    "@\nThat is wrong, and I cannot solve it.",
    "The answer is @.\nFinal answer: unknown",
    "The answer is @. Actually no, it is ~.",
    "Answer: @. Wait, that hits a snag.",
    "The answer is @. Alternatively, it could be ~.",
    "<answer>@</answer> Wait, I made a mistake. The final answer is \\boxed{~}.",
]


@pytest.mark.parametrize("name", TASKS)
def test_the_marked_answer_counts_however_it_is_marked(name):
    right, wrong = ANSWERS[name]
    misread = [
        mark
        for mark in MARKS
        if not verdict(name, mark.replace("@", right).replace("~", wrong))
        or verdict(name, mark.replace("@", wrong).replace("~", right))
    ]
    assert misread == []


@pytest.mark.parametrize("name", TASKS)
def test_a_hedge_or_a_thought_is_no_answer(name):
    right, wrong = ANSWERS[name]
    assert [t for t in NO_ANSWER if verdict(name, t.replace("@", right).replace("~", wrong))] == []


SPELLINGS = {
    "gsm8k": {
        True: [
            "So for the 9 rolls, Ann takes $18 in 1 day.",
            "She sells 9 rolls and takes a total of \\$18.00.",
            "Answer: She sells 9 rolls. Each costs $2.\nSo she takes 9 * 2 = <<9*2=18>>18 dollars.",
            "Final answer: $18 (9 x $2)",
            "Final answer: $#### 18",
            "From 2 to 5 pm she takes $18.",
            "9 * 2 => 18",
            "<answer>\n9 rolls were sold.\nShe takes $18.\n</answer>",
            "<answer>18\nEach roll brings 4 / 2 = 2.</answer>",
            "The answer is eighteen.",
            "Therefore, by selling the last 6 rolls at $3 each, Ann takes $18.",
            "So she takes $18. Check: 18 / 2 = 9.",
            "The answer is 18, not 19.",
            "The answer is $18, or 1800 cents.",
            "\\boxed{\\dfrac{36}{2}}",
            "<answer>18 = 9 * 2</answer>",
            "<answer>18 m^2</answer>",
            "<answer>1.5 dozen</answer>",
        ],
        False: [
            f"<answer>{text}</answer>"
            for text in (
                "not 18; more than 18; 18 or more; 18-19; 18 to 20; between 18 and 20; 18, 19; "
                "18k; 18 dozen; 18.5; 18 1/2; 18\u00bd; 18e3; 18^2; 2^18; \\sqrt{18}; sqrt(18); "
                "18\\pi; 18 + 1; 18 * (1 + 1); 18(2); half of 18; negative 18; $-18; \u221218; "
                "18 dollars, 19 dollars; 17, **18**, 19; between 17 and **18**; 18 (19, 20); 18M; "
                "18 eggs or 19 ducks; $18 or 19 instead; 18 but actually 19; x != 18; x >= 18; "
                "She does not take $18; It could be 18; 18 if it rains, but 7 if not; "
                "at least 18; over 18; twenty-eight; "
                "1,18; 118; 18 dollars and 50 cents; 18 hours 30 minutes; 18 (or 19); 18 - 1 = 17"
            ).split("; ")
        ]
        + ["-\\boxed{18}", "\\boxed{18}/2", "It is not \\boxed{18}"]
        + ["\\boxed{18} thousand", "9 * 2 = 18. Then she pays 3.", "Step 18", "#### - 18"],
    },
    "game24": {
        True: [
            "\\boxed{\\left(10-4\\right) \\cdot \\left(13-9\\right) = 24}",
            "<answer>(10 - 4)(13 - 9)</answer>",
            "<answer>(10 - 4) \\* (13 - 9)</answer>",
            "The answer is (10 minus 4) times (13 minus 9).",
            "Use (10 - 4) * (13 - 9) = 24\n1. 10 - 4 = 6\n2. 13 - 9 = 4\n3. 6 * 4 = 24",
            "So (10 - 4) * (13 - 9) = 6 * 4 = 24.\n\\boxed{24}",
            "<answer>\n10 - 4 = 6\n(10 - 4) *\n(13 - 9)\n</answer>",
        ],
        False: [
            "<answer>(10-4)*(13-9)\n* 2</answer>",
            "<answer>(10-4)*(13-9)\n- 1</answer>",
            "<answer>(10-4)*(13-9) squared</answer>",
            "<answer>sqrt (10-4)*(13-9)</answer>",
            "(10-4)*(13-9) is not 24. So I give 4+9+11.",
            "<answer>sqrt((10 - 4) * (13 - 9))</answer>",
            "<answer>\\sqrt{(10 - 4) * (13 - 9)}</answer>",
            "<answer>-(10 - 4) * (13 - 9)</answer>",
            "<answer>(10 - 4) * (13 - 9)!</answer>",
            "<answer>(10 - 4) ** (13 - 9)</answer>",
            "<answer>(10 - 4) * (13 - 9) plus 1</answer>",
            "<answer>(10 - 4) * (13 - 9) = 24 or 4 * 9 - 13 + 10 = 24</answer>",
            "10 - 4 = 6\n13 - 9 = 4\n6 * 4 = 24",
        ],
    },
    "prontoqa": {
        True: [
            "Sam is not cold. False",
            "The answer is False, because it is true that felines are not cold.",
            "So the statement cannot be true.",
            "<answer>not **True**</answer>",
            "We can determine that the statement is false.",
            "The statement is false.\nIf Sam were a dog, it would be true.",
            "The statement is false. It is true that Sam is a cat.",
            "False. Sam is a cat, and cats are felines.",
            'So the statement "Sam is cold" is not true.',
            "True or false: Sam is cold. It is **false**.",
            "We must decide whether it is true or false. The correct option is: B) False",
        ],
        False: [
            "<answer>not false</answer>",
            "We cannot say that the statement is false.",
            "It is not the case that the statement is false.",
            "<answer>true/false</answer>",
            "<answer>neither true nor false</answer>",
            "It is not necessarily false.",
            "We must check if it is false.",
            "<answer>falsely</answer>",
        ],
    },
    "gridworld": {
        True: [
            "The shortest path is: Up \u2192 Right \u2192 Right \u2192 Up.",
            '<answer>["up", "right", "right", "up"]</answer>',
            "<answer>U R R U</answer>",
            "\\boxed{URRU}",
            "The shortest path is **up 1 time, right, right, up** (4 moves).",
            "The path is:\nup right\nright up",
            "<answer>Go up, then right 2 times, and then up to reach the goal.</answer>",
            "Final answer:\n1. Move up to (0, 1)\n2. Right\n3. Right\n4. Up",
            "up right right up\nThat's right!",
        ],
        False: [
            "<answer>up right right up jump</answer>",
            "<answer>up right\ufffd right up</answer>",
            "<answer>not up right right up</answer>",
            "<answer>up right 3 right up</answer>",
            "<answer>up right right up/down</answer>",
            "Final answer:\n- up\n- right\n- right\n- up\n- down",
        ],
    },
}


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("label", [True, False])
def test_the_value_is_read_strictly(name, label):
    assert [text for text in SPELLINGS[name][label] if verdict(name, text).correct != label] == []


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.parametrize("trace", ["cot", "se-cot", "se-cot-tree"])
def test_a_right_trace_does_not_mend_a_wrong_or_missing_answer(name, trace):
    task = TASKS[name]
    problem = task.parse(SUMS[0] if name == "gsm8k" else PROBLEMS[name])
    trace_format = TraceFormat(trace=trace if task.space(problem) else "cot").resolve(task)
    gold = gold_completion(task, problem, trace_format)
    steps = gold.partition("<answer>")[0]
    stripped = steps.replace("<think>", "").replace("</think>", "")
    assert grade(task, problem, gold)
    for start in (steps, stripped, steps.removeprefix("<think>")):
        for end in ("", "<answer>\n\n</answer>", f"<answer>{ANSWERS[name][1]}</answer>"):
            assert not grade(task, problem, start + end)
    assert not any(grade(task, problem, gold[:end]) for end in range(0, len(gold), 7))


PIECES = [
    *"<answer> </answer> </think> \\boxed{ \\frac{ { } ( ) ** #### $ = - / . , : 0 1/0 9 x".split(),
    *(
        "The answer is ",
        "Answer:",
        " or ",
        "\n",
        " ",
        "up ",
        "true ",
        "if ",
        "\u0663",
        "one ",
        "\u017fix ",
    ),
]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_reply_gets_a_verdict_and_none_is_right_by_chance(reply):
    assert not any(verdict(name, reply) for name in TASKS)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_a_huge_reply_gets_a_verdict(name):
    # Were any pattern quadratic, this would run for hours.
    for piece in PIECES:
        text = piece * (200_000 // len(piece))
        assert not verdict(name, f"{text} x") and not verdict(name, f"<answer>{text}</answer>")


def test_a_task_of_ones_own_takes_only_a_block_after_the_thinking():
    task = load_task("examples.jugs:Jugs")
    problem = task.parse({"small": 3, "large": 5, "goal": 3})
    assert grade(task, problem, "<think>pour</think><answer> fill </answer>")
    assert not grade(task, problem, "The answer is fill")
    assert not grade(task, problem, "<think><answer>fill</answer>")


def test_only_a_right_verdict_is_truthy():
    wrong = Verdict("why", "detail")
    assert (bool(Verdict()), bool(wrong), wrong.correct) == (True, False, False)
    assert (
        tuple(wrong) == (wrong.failure, wrong.detail, None, None) == ("why", "detail", None, None)
    )
    assert not hasattr(TASKS["gsm8k"], "reward")


def test_number_words_are_added_up_and_a_vote_reads_the_question():
    task = TASKS["gsm8k"]
    problem = task.parse({"question": "How many dozen eggs?", "answer": "#### 25"})
    assert grade(task, problem, "The answer is twenty-five.")
    assert (
        task.ballot(problem, "7 dozen") == task.ballot(problem, "7") != task.ballot(problem, "84")
    )
