from math import exp
from random import Random
from runpy import run_path

import pytest
from support import (
    ROOT,
    SMALL,
    SUMS,
    document,
    gsm8k_source,
    plain_logprobs,
    refused,
    rows,
    run,
    save,
)

from secot.data.splits import split_problems
from secot.engines.base import Scores
from secot.evaluation.statistics import rate
from secot.models.codec import Codec
from secot.reach.fit import fit
from secot.reach.guidance import Guide
from secot.reach.rollouts import Walker
from secot.reach.surprisal import surprisal
from secot.records.probe import read_probed
from secot.tasks import load_task
from secot.traces.format import TraceFormat
from secot.traces.writer import gold_completion


@pytest.fixture(scope="module")
def probed(once, trained, data):
    options = {
        "problems": data("cot") / "train.jsonl",
        "sizes": {"train": 12},
        "rollouts": 12,
        "max_new_tokens": 90,
    }
    options |= {
        "model": trained("cot"),
        "temperature": 0.8,
        "temperatures": [1.5],
        "rare_effort": 6,
    }
    return options, once("probe", lambda out: run("probe", out=out, **options))


def test_i_eff_is_the_plain_surprisal_and_bounds_the_hit_rate(probed, trained, data):
    codec = Codec.load(str(trained("cot")))
    for row, known in zip(
        rows(probed[1] / "probe.jsonl"), rows(data("cot") / "train.jsonl"), strict=False
    ):
        guidance = "".join(text for text, _ in row["tokens"])
        assert known["completion"][0]["content"].startswith(guidance)
        nats = -sum(
            plain_logprobs(
                trained("cot"), codec.prompt_ids(known["prompt"]), codec.encode(guidance), 0.8
            )
        )
        assert row["i_eff"] == pytest.approx(nats, abs=1e-3) == sum(row["i_eff_steps"])
        assert row["i_eff_legal"] <= row["i_eff"] + 1e-3 < row["i_eff_wrong"]
        assert exp(-nats) - 0.2 <= row["stages"][0]["hit"]["rate"]
        assert 0 <= row["spectral_gap"] <= 1
        assert row["plan"]["in_reach"]


def test_batches_and_leaving_out_the_gap_change_nothing_else(probed, tmp_path):
    out = run("probe", out=tmp_path, chunk=3, spectral_gap=False, **probed[0])
    single = rows(out / "probe.jsonl")
    for one, other in zip(single, rows(probed[1] / "probe.jsonl"), strict=True):
        assert one["i_eff"] == pytest.approx(other["i_eff"], abs=1e-3)
        assert one["plan"] == other["plan"]
        assert one["spectral_gap"] is None


def test_problems_with_long_guidance_can_be_left_out(probed, tmp_path):
    every = list(read_probed(probed[1]))
    options = probed[0] | {"rollouts": 1, "rare_effort": 0, "spectral_gap": False}
    kept = read_probed(run("probe", out=tmp_path / "short", max_guidance_steps=1, **options))
    short = [problem.id for problem in every if problem.steps == 1]
    assert [problem.id for problem in kept] == short
    assert 0 < len(short) < len(every)

    long = save(tmp_path / "long.jsonl", [p.problem for p in every if p.steps > 1])
    options = {"model": options["model"], "problems": long, "out": tmp_path / "none"}
    refused("longer than 1", "probe", max_guidance_steps=1, **options)


def test_the_example_of_controls_begins_with_the_probes_own_comparison(probed, capsys):
    run_path(str(ROOT / "examples/reach_controls.py"))["print_controls"](probed[1])
    own = document(probed[1] / "summary.json")["fit"]["predictors"]["I_eff"]["held_out_loss"]
    assert capsys.readouterr().out.splitlines()[1] == f"  {own:.3f} from I_eff"


def test_grpo_reads_the_plan(probed, trained, tmp_path):
    plan = rows(probed[1] / "plan.jsonl")
    hard = [row for row in plan if not row["in_reach"]]
    assert 0 < len(hard) < len(plan)
    options = {
        "config": "configs/grpo/tiny.yaml",
        "max_steps": 2,
        "per_device_train_batch_size": 16,
        "validation_count": 0,
        "no_signal_steps": 0,
    }
    run(
        "grpo",
        model_name_or_path=trained("cot"),
        plan=probed[1],
        guidance="curriculum",
        output_dir=tmp_path,
        **options,
    )
    assert document(tmp_path / "secot.json")["hard_problems"] == len(hard)


def test_splitting_agrees_with_plain_sampling_on_a_real_model(trained, data, tmp_path):
    from secot.decoding.driver import drive
    from secot.engines.opening import open_engine
    from secot.evaluation.setup import Setup
    from secot.reach.probe import ProbeSettings

    settings = ProbeSettings(
        model=str(trained("cot")), problems=data("cot") / "train.jsonl", out=tmp_path
    )
    setup = Setup.of(settings, [], 0)
    guides = (
        Guide(setup.task, item.problem, setup.trace_format, setup.codec) for item in setup.items
    )
    walker = Walker(max(guides, key=lambda guide: len(guide.steps)), 0, 45, None)
    with open_engine(settings.model, settings) as engine:
        (plain, _), (split, _) = drive(
            engine, [walker.stage(0, 1000, 1.6, 0), walker.rare(100, 4, 1.6, 0)]
        )
    assert 0.01 < plain["hit"]["rate"] < 0.5
    assert split["estimate"] == pytest.approx(plain["hit"]["rate"], rel=0.35)


@pytest.mark.parametrize("task", ["gridworld", "game24", "gsm8k", "prontoqa"])
def test_every_task_can_be_probed(base, tmp_path, task):
    options = {
        "gridworld": SMALL | {"train_size": 3},
        "gsm8k": gsm8k_source(tmp_path),
        "prontoqa": {"train_hops": 1},
    }
    out = run(
        "probe",
        model=base,
        task=task,
        task_options=options.get(task, {}),
        count=1,
        shots=0,
        rollouts=2,
        rare_effort=2,
        max_new_tokens=130,
        out=tmp_path / "out",
    )
    [row] = rows(out / "probe.jsonl")
    assert row["i_eff"] > 20
    assert (row["stages"][0]["hit"]["rate"], row["stages"][-1]["hit"]["rate"]) == (0, 1)
    assert row["rare"]["estimate"] == 0 < row["rare"]["high"]


@pytest.mark.parametrize("cause", ["I_eff", "distance"])
def test_the_fit_finds_the_true_predictor(cause):
    random, table = Random(0), []
    [stored] = read_probed(ROOT / "tests/format-1/probe")
    for _ in range(80):
        values = {"I_eff": random.uniform(0, 20), "distance": random.uniform(0, 20)}
        hits = sum(random.random() < 1 / (1 + (1 + values[cause]) ** 2 / 9) for _ in range(32))
        stage = stored.stages[0].but(hit=rate(hits, 32))
        nats = stored.surprisal.but(i_eff_steps=[values["I_eff"]], i_eff_legal_steps=None)
        table.append(stored.but(stages=[stage], surprisal=nats, distances=[values["distance"]]))
    found = fit(table, 0.05)
    assert min(found.predictors, key=lambda name: found.predictors[name].held_out_loss) == cause
    assert cause != "I_eff" or found.threshold_nats == pytest.approx(12, abs=2)


def test_a_value_is_a_hit_in_any_wording_unless_its_arithmetic_is_wrong(base):
    task = load_task("gsm8k")
    guide = Guide(task, task.parse(SUMS[3]), TraceFormat(trace="cot"), Codec.load(str(base)))
    for reply, level in (("So 12 - 2 = 10 remain.", 2), ("So <<12-1=10>>10.", 1), ("Hmm.", 1)):
        visits = guide.visits(f"{guide.text(1)}\n{reply}")
        assert max(guide.level(visit.state, 0) for visit in visits) == level


@pytest.mark.parametrize("reply", ["2 - 12 = <<2-12=-10>>-10.", "2 - 12 = -$10", "2 - 12 = $-10"])
def test_a_value_of_the_wrong_sign_is_no_hit(base, reply):
    task = load_task("gsm8k")
    guide = Guide(task, task.parse(SUMS[3]), TraceFormat(trace="cot"), Codec.load(str(base)))
    [visit] = guide.visits(reply)
    assert guide.level(visit.state, 0) == 0


@pytest.mark.parametrize("joined", ["]\n", "\nStep"])
def test_guidance_has_the_tokens_of_a_whole_reply_where_steps_end_inside_a_token(base, joined):
    """Qwen's tokenizer has the first of these tokens, and a tiny model's has the second."""
    task, tokenizer = load_task("gridworld"), Codec.load(str(base)).tokenizer
    tokenizer.add_tokens([joined])
    codec, cot = Codec(tokenizer), TraceFormat(trace="cot").resolve(task)
    [(problem, _)] = split_problems(task, "train", 0, [0])
    guide = Guide(task, problem, cot, codec)
    whole = codec.completion_ids(gold_completion(task, problem, cot))

    for given in range(len(guide.steps) + 1):
        [request] = next(Walker(guide, 0, 999, None).stage(given, 1, 1, 0))
        assert request.prefill == whole[: len(request.prefill)]
        assert codec.decode(request.prefill).rstrip() == guide.text(given)

    search = surprisal(guide, 1)
    guidance, wrong = next(search)
    assert guidance.continuation == request.prefill
    moves = search.send([Scores([0.0] * len(q.continuation), []) for q in (guidance, wrong)])
    scored = [(q.prompt + q.continuation)[len(guide.prompt) :] for q in moves]
    assert sum(ids == whole[: len(ids)] for ids in scored) == len(guide.steps) > 1


@pytest.mark.parametrize("options", [{"trace": "cot"}, {}, {"depth_first": True}], ids=str)
def test_each_step_of_guidance_reaches_one_more_state_of_the_path(base, options):
    task, codec = load_task("gridworld"), Codec.load(str(base))
    for problem, _ in split_problems(task, "train", 0, range(10)):
        guide = Guide(task, problem, TraceFormat(**options).resolve(task), codec)
        for count in range(1, len(guide.steps) + 1):
            levels = [(guide.level(v.state, 0), v.step) for v in guide.visits(guide.text(count))]
            assert max(levels) == (count, count)


def test_the_report_shows_the_probe(probed, tmp_path):
    page = (run("report", probed[1], out=tmp_path) / "report.html").read_text()
    for title in (
        "Hit rate against I_eff",
        "Curriculum stages",
        "Temperature",
        "The plan",
        'nats" style=',
    ):
        assert title in page


def test_a_direct_model_has_no_steps_to_probe(trained, tmp_path):
    refused("direct has none", "probe", model=trained("direct"), count=1, out=tmp_path)
