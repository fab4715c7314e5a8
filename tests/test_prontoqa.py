import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, document, public, refused, rows, run, save

from secot.data.splits import split_problems
from secot.scratch.start import RandomStart
from secot.scratch.tiny import TinyShape, tiny_codec
from secot.scratch.vocabularies import vocabulary_of
from secot.tasks import load_task, read_problems
from secot.tasks.prontoqa.generate import random_problem
from secot.tasks.prontoqa.logic import sentences
from secot.traces.format import TraceFormat
from secot.traces.parser import plain_steps
from secot.traces.writer import gold_tree

TASK = load_task("prontoqa")
CAT = {
    "question": "Cats are felines. Every feline is not cold. Each dog is cold. Sam is a cat.",
    "query": "True or false: Sam is cold.",
    "answer": "False",
}


@given(st.integers(1, 20), st.integers(0, 10**6))
def test_a_generated_problem_has_its_hops_and_a_proof(hops, seed):
    problem = TASK.parse(random_problem(hops, Random(seed)))
    assert TASK.features(problem)["hops"] == hops
    assert problem.theory.proves([branch.action for branch in TASK.gold(problem)])


def shortcuts(problem):
    """Guesses that do no deduction. Each picks one of the rules that name the asked property."""
    theory, text = problem.theory, problem.question.lower()
    rules = [rule for rule in theory.rules.values() if rule[1].word == theory.asked.word]
    picked = {
        "frequent subject": max(rules, key=lambda rule: text.count(rule[0].word)),
        "first rule": rules[0],
        "last rule": rules[-1],
        "subject named last": max(rules, key=lambda rule: text.rfind(rule[0].word)),
        "subject named first": min(rules, key=lambda rule: text.find(rule[0].word)),
    }
    guesses = {name: rule[1].holds == theory.asked.holds for name, rule in picked.items()}
    return guesses | {"always true": True, "sign of the query": theory.asked.holds}


def test_shortcuts_score_about_half():
    problems = [TASK.parse(random_problem(1 + n % 5, Random(n))) for n in range(1000)]
    for name in shortcuts(problems[0]):
        assert 440 < sum(shortcuts(p)[name] == p.label for p in problems) < 560, name


def ends_of_the_fork(problem):
    """For each rule at the one choice of a proof: the rules from there on, and the last claim."""
    theory = problem.theory
    [fork] = [moves for step in TASK.gold(problem) if len(moves := theory.moves(step.state)) > 1]
    for branch in fork:
        rules, following = [], [branch]
        while following and following[0].status != "goal":
            rules += [theory.rules[b.state] for b in following if b.state in theory.rules]
            following = theory.moves(following[0].state)
        yield len(rules), rules[-1][1]


def test_only_the_last_rule_of_a_branch_tells_whether_it_is_the_right_one():
    lengths = set()
    for problem in (TASK.parse(random_problem(5, Random(n))) for n in range(50)):
        (length, end), (other_length, other_end) = ends_of_the_fork(problem)
        assert length == other_length and not (end.is_kind or other_end.is_kind)
        assert [end.word, other_end.word].count(problem.theory.asked.word) == 1
        lengths.add(length)
    assert lengths == {1, 2, 3, 4, 5}


def test_fewer_denials_change_training_alone_and_leave_the_label_even():
    task = load_task("prontoqa", {"train_denials": 0.1, "train_hops": 1})
    train = [problem for problem, _ in split_problems(task, "train", 0, range(300))]
    assert sum(not problem.theory.asked.holds for problem in train) < 50
    assert 120 < sum(problem.label for problem in train) < 180
    usual, skewed = (split_problems(one, "test", 0, range(10)) for one in (TASK, task))
    assert [TASK.dump(p) for p, _ in usual] == [TASK.dump(p) for p, _ in skewed]
    assert task.augmentations() and not TASK.augmentations()


def test_distractors_lengthen_training_prompts_and_are_never_searched():
    task = load_task("prontoqa", {"distractors": 30, "train_hops": 2})

    def sizes(split):
        return [task.features(p)["sentences"] for p, _ in split_problems(task, split, 0, range(40))]

    assert max(sizes("validation")) == 10 and 30 < max(sizes("train")) <= 40
    for problem, _ in split_problems(task, "train", 0, range(40)):
        tree = gold_tree(task, problem, TraceFormat().resolve(task))
        assert len(tree.steps) <= 6 and max(map(len, tree.steps)) <= 2
    assert task.augmentations()


@pytest.mark.parametrize("name", ["345hop_random_true.json", "logic_lm_dev.json"])
def test_the_prover_derives_every_public_label(name):
    # Reading a problem proves its label, and refuses the file if the two differ.
    assert len(list(read_problems(TASK, public(f"prontoqa/{name}")))) == 400


def test_every_public_proof_is_accepted():
    for entry in document(public("prontoqa/345hop_random_true.json")).values():
        for example in entry.values():
            assert TASK.parse(example).theory.proves(example["chain_of_thought"])


def test_a_right_label_with_a_wrong_proof_does_not_score_as_a_proof():
    problem = TASK.parse(CAT)
    proof = sentences(
        "Sam is a cat. Every cat is a feline. Sam is a feline. Felines are not cold. Sam is "
        "not cold."
    )
    assert TASK.other_scores(problem, "false", proof) == {"proof": True}
    for wrong in (proof[:3], proof[3:], [*proof[:1], "Cats are not cold.", proof[-1]]):
        assert TASK.other_scores(problem, "false", wrong) == {"proof": False}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": "True"}, "the rules prove False"),
        ({"query": "True or false: Sam is red."}, "neither true nor false"),
        ({"question": "Sam likes cats."}, "cannot read the sentence"),
        ({"question": "Each cat is red or cold."}, "cannot read the sentence 'Each cat is red or"),
        ({"question": "Some cats are cold."}, "cannot read the sentence 'Some cats"),
        ({"question": "Cats are not red and cold."}, "cannot read the sentence 'Cats are not"),
        ({"query": "True or false: Sam is cold and red."}, "cannot read the query"),
    ],
)
def test_a_malformed_problem_is_named(tmp_path, change, cause):
    problems = save(tmp_path / "p.jsonl", [CAT, CAT | change])
    refused(f"row 2: .*{cause}", "data", task="prontoqa", problems=problems, out=tmp_path / "out")


@pytest.mark.parametrize("options", [{}, {"test_hops": 20, "kinds": 80}])
def test_a_tiny_model_reads_each_sentence_of_the_longest_proof_as_two_tokens(options):
    task = load_task("prontoqa", options)
    [(problem, _)] = split_problems(task, task.hardest()[0], 0, range(1))
    codec = tiny_codec([problem.question], vocabulary_of(task), TinyShape())
    ids = codec.encode(problem.question)
    assert codec.decode(ids) == problem.question
    assert len(ids) == 2 * len(sentences(problem.question))


def test_look_back_starts_half_the_first_heads_on_the_previous_token(tmp_path):
    import torch

    shape = TinyShape(hidden_size=128, head_dim=32, rope_theta=1e6, look_back=True)
    start = RandomStart("tiny", shape=shape, muon_rate=None, curriculum=0, position_gaps=0)
    codec, _ = start.codec(TASK, [])
    start.save(tmp_path, TASK, codec, None)
    model, _ = start.load(tmp_path, "float32")
    model.set_attn_implementation("eager")
    ids = torch.tensor([codec.encode(random_problem(5, Random(0))["question"])])
    first_layer = model(ids, output_attentions=True).attentions[0][0]
    on_previous = first_layer.diagonal(-1, 1, 2).mean(1)
    assert on_previous[0] > 0.9 and on_previous[1] < 0.2


def test_a_proof_without_markers_scores_as_a_proof():
    def proves(reply):
        actions = [line.action for step in plain_steps(reply) for line in step.lines]
        return TASK.other_scores(TASK.parse(CAT), TASK.find_answer(reply), actions)["proof"]

    replies = [row["completion"] for row in rows(ROOT / "tests/cases/prontoqa-plain-proofs.jsonl")]
    replies.append(
        "Let's reason:\n1. Since Sam is a cat and all cats are felines, **Sam is a feline**.\n"
        "2. Every feline is not cold, so Sam is not cold.\n\nThe statement is false."
    )
    assert [proves(reply) for reply in replies] == [True] * 3
    assert not any(proves(reply.replace("are felines", "are dogs")) for reply in replies)
    assert not proves("Sam is not cold.\n<answer>false</answer>")


def test_a_conjunction_is_two_rules(tmp_path):
    problems = ROOT / "tests/cases/prontoqa-conjunction.jsonl"
    out = run("data", task="prontoqa", trace="cot", problems=problems, out=tmp_path)
    [row] = rows(out / "train.jsonl")
    assert "Every wumpus is a tumpus." in row["completion"][0]["content"]


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ("Cats are felines", "All cats are felines"),
        ("Cats are felines", "A cat is a feline"),
        ("Every feline is not cold", "No feline is cold"),
        ("Every feline is not cold", "No felines are cold"),
    ],
)
def test_other_wordings_are_the_same_theory(usual, other):
    reworded = TASK.parse(CAT | {"question": CAT["question"].replace(usual, other)})
    assert TASK.content(reworded) == TASK.content(TASK.parse(CAT))


def test_saved_proofs_without_markers_are_scored(tmp_path):
    answers = ROOT / "tests/cases/prontoqa-plain-proofs.jsonl"
    out = run("score", task="prontoqa", answers=answers, out=tmp_path)
    assert [row["scores"] for row in rows(out / "samples.jsonl")] == [{"proof": True}] * 2


def test_a_run_on_an_earlier_generators_problems_is_not_taken_for_this_one(tmp_path):
    drawing = {"task": "prontoqa", "count": 2, "out": tmp_path / "drawn"}
    record = document(run("data", **drawing) / "run.json")
    (tmp_path / "drawn/run.json").write_text(json.dumps(record | {"inputs": {}}))  # As of 0.1.0.
    refused("different generated problems", "data", **drawing)
    given = run(
        "data", task="prontoqa", problems=tmp_path / "drawn/train.jsonl", out=tmp_path / "b"
    )
    assert list(document(given / "run.json")["inputs"]) == ["problems"]
