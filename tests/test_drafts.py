"""A draft may save time. It never changes a reply, and a wrong one costs little."""

from collections import Counter
from contextlib import contextmanager
from math import exp
from random import Random

import pytest
import torch
from support import document, plain_logprobs, rows, run

from secot.decoding.drafts import HeadStart
from secot.engines.base import Query, Request
from secot.engines.proposals import Guess, Proposer
from secot.engines.remembering import RememberingEngine
from secot.engines.settings import EngineSettings
from secot.engines.speculation import STEP_ON_A_CPU, Speculation
from secot.engines.transformers_engine import TransformersEngine
from secot.evaluation.evaluator import Evaluator
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Setup
from secot.files import load_rows, stable_hash
from secot.models.codec import Codec


def packed(model, **options):
    return TransformersEngine(
        TransformersEngine.load(str(model), EngineSettings()).model, **options
    )


def stock(model):
    """The engine on transformers' own attention and `generate`, which shares no cache with ours."""
    from transformers import AutoModelForCausalLM

    return TransformersEngine(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))


@contextmanager
def counted(engine):
    """Passes and tokens, as the model's embedding sees them."""
    seen = Counter()
    embedding = engine.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(
        lambda _, ids: seen.update(passes=1, tokens=ids[0].numel())
    ):
        yield seen


def cost(seen):
    return seen["tokens"] + STEP_ON_A_CPU * seen["passes"]


def spoilt(right, random):
    """Drafts of every quality, the right one first."""
    half = len(right) // 2
    return [
        right,
        tuple(5 if random.random() < 0.05 else token for token in right),
        right[:9] + right[half:] + right[9:half],
        tuple(random.choices(range(300), k=80)),
        right[:5],
        right * 2,
    ]


@pytest.fixture(scope="module")
def solved(trained, data):
    """Requests for two worlds that the model knows and one that it does not, with their drafts."""
    codec = Codec.load(str(trained("se-cot")))
    table = rows(data("se-cot") / "train.jsonl")[:2] + rows(data("se-cot") / "test.jsonl")[:1]
    return [
        Request(
            codec.prompt_ids(row["prompt"]),
            (),
            150,
            codec.stop_ids,
            draft=codec.completion_ids(row["completion"][0]["content"]),
        )
        for row in table
    ]


def with_each_draft(requests):
    drafts = {r.draft: spoilt(r.draft, Random(0)) for r in requests}
    return [[r._replace(draft=drafts[r.draft][kind]) for r in requests] for kind in range(6)]


@pytest.mark.parametrize("temperature", [0, 1.3])
def test_every_draft_gives_the_very_replies_of_stock_decoding(trained, solved, temperature):
    requests = [
        r._replace(
            prefill=r.draft[:given], max_tokens=150 - 20 * seed, temperature=temperature, seed=seed
        )
        for r, given in zip(solved, (0, 40, 3), strict=True)
        for seed in range(4)
    ]
    expected = stock(trained("se-cot")).generate(requests)
    model = packed(trained("se-cot")).model
    for number, drafted in enumerate(with_each_draft(requests)):
        engine = TransformersEngine(model, cache_bytes=2**21 if number == 1 else None)
        assert engine.generate(drafted) == expected
        assert engine.drafted().accepted > 0 or number > 2


def test_samples_have_the_models_distribution_whatever_the_draft(trained, solved):
    engine, request = packed(trained("se-cot")), solved[0]._replace(max_tokens=4, temperature=1.4)
    for draft in (request.draft, (*request.draft[:2], 5, 5), (9, 77, 140, 31)):
        fresh = TransformersEngine(engine.model)
        replies = fresh.generate([request._replace(seed=n, draft=draft) for n in range(256)])
        assert fresh.drafted().checked > 0
        chances = plain_logprobs(trained("se-cot"), request.prompt, request.draft[:4], 1.4)
        for length in range(1, 5):
            share = sum(reply[:length] == request.draft[:length] for reply in replies) / 256
            assert share == pytest.approx(exp(sum(chances[:length])), abs=0.08)


def test_a_slip_does_not_cost_the_rest_of_the_trace(trained, solved):
    right, passes = solved[0].draft, []
    for draft in ((), right, (*right[:9], 5, *right[10:]), right[:9] + right[12:]):
        engine = packed(trained("se-cot"))
        with counted(engine) as seen:
            assert engine.generate([solved[0]._replace(draft=draft)]) == [right[:150]]
        passes.append(seen["passes"])
    assert max(passes[1:]) < passes[0] / 2


def test_a_proposal_comes_from_the_nearest_longest_match_or_from_the_reply():
    draft = (1, 2, 3, 4, 5, *range(10, 20), 1, 2, 3, 4, 6, 7)
    assert Proposer(draft, ()).guess(3) == Guess((1, 2, 3), 128)
    assert Proposer(draft, (9, 1, 2, 3, 4)).guess(2) == Guess((5, 10), 4)
    assert Proposer(draft, (*[9] * 14, 1, 2, 3, 4)).guess(9).tokens == (6, 7)
    assert Proposer(draft, (31, 32, 33, 34, 35, 31, 32, 33, 34)).guess(2).tokens == (35, 31)
    proposer = Proposer(draft, (1,))
    proposer.extend((2, 99))
    assert proposer.guess(2) == Guess((4, 5), 0)


def test_a_guess_is_fed_up_to_a_token_that_is_often_wrong_unless_rows_are_few():
    speculation, guess = Speculation(on_cpu=True), Guess((1, 2, 3, 4), 128)
    for chosen in [(1, 2, 9), (1, 2, 3, 4)] * 20:
        speculation.note_row(guess, 1, 3, [chosen])
    for running, fed in ((200, (1, 2)), (2, (1, 2, 3, 4))):
        speculation.begin_step(running)
        assert speculation.worth_feeding(guess) == fed


@pytest.mark.parametrize("opened", [packed, stock])
def test_drafts_that_are_checked_in_advance_give_the_models_own_text(trained, solved, opened):
    engine = opened(trained("se-cot"))
    asked = [r._replace(draft=(), max_tokens=n) for r in solved for n in (7, 150)]
    expected, accepted = engine.generate(asked), []
    for drafted in with_each_draft(solved):
        head_start = HeadStart(engine)
        # Many prompts without a draft leave enough to spare for a check of each that has one.
        # A right one lets an engine that packs pass its trial.
        head_start.check([[solved[1]]] + [[r] for r in drafted] + [[asked[0]]] * 200)
        assert head_start.generate(asked) == expected
        accepted.append(head_start.record.accepted)
    assert accepted[0] > accepted[3] > 0


def test_a_draft_is_checked_again_after_a_slip_where_the_engine_cannot_follow_it(trained, solved):
    engine, right = stock(trained("se-cot")), solved[0].draft[:150]
    slipping = solved[0]._replace(draft=(*right[:9], 5, 5, *right[10:]))
    head_start = HeadStart(engine)
    with counted(engine) as seen:
        head_start.check([[slipping]] + [[solved[1]._replace(draft=())]] * 2000)
        assert head_start.generate([solved[0]]) == [right]
    assert seen["passes"] < 30 < len(right) / 3


def evaluation(model, engine, tmp_path, **options):
    settings = EvalSettings(model=str(model), out=tmp_path, **options)
    setup = Setup.of(settings, None, 0)
    with counted(engine) as seen:
        found = Evaluator(settings, setup, engine.context).rows(engine, setup.items)
    return [row | {"seconds": None} for row in found], seen


@pytest.mark.parametrize(
    ("trace", "options"),
    [
        ("se-cot-tree", {"block_tokens": 24}),
        ("se-cot-tree", {"block_tokens": 24, "max_new_tokens": 60}),
        ("se-cot", {"max_new_tokens": 100, "method": "pass@k", "samples": 3, "temperature": 0.5}),
    ],
)
def test_drafts_change_nothing_in_a_sample_but_its_time(trained, data, tmp_path, trace, options):
    model = trained(trace)
    options = options | {"problems": data(trace) / "train.jsonl", "sizes": {"test": 2}}
    (plain, slow), (drafted, fast) = (
        evaluation(model, packed(model), tmp_path, draft=draft, **options)
        for draft in (False, True)
    )
    assert drafted == plain
    # Where the budget cuts a tree off, blocks that were never drafted are decoded all the same.
    assert fast["passes"] < slow["passes"] or options.get("max_new_tokens") == 60
    assert fast != slow


def test_a_right_tree_is_checked_in_one_pass(trained, data, tmp_path):
    model, problems = trained("se-cot-tree"), data("se-cot-tree") / "train.jsonl"
    engine, scored = packed(model), []
    real = engine.score

    def watched(queries):
        with counted(engine) as seen:
            scores = real(queries)
        scored.append((seen["passes"], seen["tokens"], engine.scoring_cost(queries), len(queries)))
        return scores

    engine.score = watched
    [row], _ = evaluation(model, engine, tmp_path, problems=problems, count=1)
    [(passes, tokens, cost, blocks)] = [each for each in scored if each[3]]
    assert (passes, blocks, row["correct"]) == (1, row["calls"], True)
    assert tokens == cost - 1  # The last token is no input.


def test_drafts_are_not_checked_where_scoring_costs_more_than_decoding(trained):
    engine, prompt = stock(trained("se-cot")), (7,) * 100
    blocks = [Request(prompt, (n,), 20, (), draft=(n, *range(20))) for n in range(10)]
    queries = [Query(prompt, block.draft) for block in blocks]
    assert engine.scoring_cost(queries) == 10 * 121
    assert packed(trained("se-cot")).scoring_cost(queries) == 100 + 10 * 21
    with counted(engine) as seen:
        HeadStart(engine).check([blocks] * 200)
    assert not seen


@pytest.mark.parametrize(
    ("trace", "opened", "options"),
    [
        ("se-cot", packed, {"count": 2}),
        ("se-cot", packed, {"count": 3, "method": "pass@k", "samples": 4}),
        ("se-cot", stock, {"count": 40}),
        ("se-cot-tree", packed, {"count": 8, "block_tokens": 20}),
        ("se-cot-tree", packed, {"count": 60, "block_tokens": 20}),
    ],
)
def test_a_model_that_is_always_wrong_costs_a_tenth_more_at_most(
    trained, tmp_path, trace, opened, options
):
    model, costs = trained(trace), []
    options = options | {"splits": ["test"], "max_new_tokens": 50}
    for draft in (False, True):
        engine = opened(model)
        engine.model.lm_head.weight.data = engine.model.lm_head.weight.data.roll(1, 0)
        found, seen = evaluation(model, engine, tmp_path, draft=draft, **options)
        assert not any(row["correct"] for row in found)
        # Without packing, the steps of the trial come on top.
        costs.append(cost(seen) if engine.packs else seen["tokens"])
    assert costs[0] != costs[1] <= 1.1 * costs[0]


def test_no_draft_adds_more_than_a_tenth_while_decoding(trained, solved):
    requests = [r._replace(temperature=0.9, seed=n) for r in solved for n in range(3)]
    model, costs = packed(trained("se-cot")).model, []
    for drafted in ([r._replace(draft=()) for r in requests], *with_each_draft(requests)[1:4]):
        with counted(engine := TransformersEngine(model)) as seen:
            engine.generate(drafted)
        costs.append(cost(seen))
    assert costs[1] < costs[0] and max(costs) <= 1.1 * costs[0]


def test_an_answer_is_saved_under_the_same_key_with_any_draft(trained, solved, tmp_path):
    request = solved[0]._replace(max_tokens=3)
    RememberingEngine(packed(trained("se-cot")), tmp_path / "answers", 0).generate([request])
    as_released = stable_hash((request.prompt, (), 3, request.stop, 0, 0))
    assert [row["key"] for row in load_rows(tmp_path / "answers")] == [as_released]


def test_the_summary_counts_drafts(trained, data, tmp_path):
    problems = data("cot") / "train.jsonl"
    out = run("eval", model=trained("cot"), problems=problems, out=tmp_path)
    drafts = document(out / "summary.json")["decoding"]["draft"]
    written = sum(row["completion_tokens"] for row in rows(out / "samples.jsonl"))
    assert written / 2 < drafts["accepted"] <= drafts["checked"] < written


def test_the_probe_finds_the_same_with_and_without_drafts(trained, data, tmp_path):
    from secot.decoding.driver import drive
    from secot.reach.guidance import Guide
    from secot.reach.rollouts import Walker

    model, found, passes = trained("cot"), [], []
    settings = EvalSettings(model=str(model), problems=data("cot") / "train.jsonl", out=tmp_path)
    setup = Setup.of(settings, None, 0)
    guides = [Guide(setup.task, i.problem, setup.trace_format, setup.codec) for i in setup.items]
    for draft in (False, True):
        searches = [Walker(guide, 0, 70, None, draft).curriculum(4, 0.7, 0) for guide in guides]
        with counted(engine := packed(model)) as seen:
            found.append([stages for stages, _ in drive(engine, searches)])
        passes.append(seen["passes"])
    assert found[0] == found[1]
    assert passes[1] < passes[0]
