import json
import os
import pkgutil
import sys
import time

import pytest
from support import execute, program, refused

from secot.bench import clock, fine_tuning, sft, sides
from secot.bench.inputs import Inputs, model_facts
from secot.bench.run import BENCHMARKS, BenchSettings
from secot.bench.timing import Case, Outcome, measure
from secot.models.provenance import training_keys
from secot.tasks import content_key


@pytest.mark.slow
def test_the_sides_take_turns_against_the_fastest_peer_and_a_difference_shows():
    turns = []

    def side(name, work):
        return lambda: lambda: turns.append(name) or Outcome(sum(range(work)))

    peers = {"slow": side("slow", 3 * 10**6), "fast": side("fast", 10)}
    row = measure(Case("case", 1, 2, side("ours", 11), peers), repeats=2)
    assert turns == ["ours", "slow", "fast", "ours", "fast", "ours", "fast"]
    assert (row["peer"], row["agree"]) == ("fast", False)


def test_work_that_times_itself_needs_no_turn_to_warm_up():
    def side(seconds):
        return lambda: lambda: Outcome("same", 0.5, seconds)

    row = measure(Case("case", 1, 2, side(2), {"peer": side(5)}, facts={"pretrained": True}), 1)
    assert (row["ratio"], row["turns"], row["agree"], row["pretrained"]) == (2.5, 1, True, True)
    assert row["success"] == 0.5


@pytest.mark.skipif(sides.ON_GPU, reason="a GPU's profile names operators")
def test_a_missed_target_says_where_our_time_went():
    def busy():
        return Outcome(sum(range(5 * 10**6)), seconds=2)

    case = Case("case", 1, 2, lambda: busy, {"peer": lambda: lambda: Outcome(0, seconds=1)})
    [(name, share), *_] = measure(case, 1, profiled=True)["profile"].items()
    assert name.endswith("busy") and share > 0.8


def test_processor_time_counts_a_childs_work_and_no_waiting():
    if clock.clock_name() == "wall":
        pytest.skip("with a GPU or several threads, the clock is the wall's")
    start = clock.now()
    time.sleep(0.2)
    waited = clock.now()
    execute([sys.executable, "-c", "import time\nwhile time.process_time() < 0.2: pass"])
    assert waited - start < 0.15 < clock.now() - waited


@pytest.mark.slow
def test_json_rows_of_a_users_checkpoint_against_vllm(trained):
    model = str(trained("cot"))
    command = program("bench", "probe", "--json", model=model, count=2, repeats=1)
    [row] = json.loads(execute(command, env=os.environ | {"TORCH_COMPILE_DISABLE": "1"}).stdout)
    assert row["peer"].startswith("vLLM" if sides.HAS_VLLM else "transformers")
    assert row["clock"] == clock.clock_name()  # n-gram speculation once added a thread.
    assert (row["agree"], row["pretrained"], row["model"]) == (True, False, model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "trace", "cases"),
    [
        ("eval", "se-cot", ["greedy se-cot", "pass@8", "a model that is always wrong"]),
        ("eval", "se-cot-tree", ["greedy se-cot-tree", "a model that is always wrong"]),
        ("search", "cot", ["Algorithm 2", "Tree of Thoughts"]),
        ("search", "se-cot", []),
        ("probe", "cot", ["all stages"]),
        ("grpo", "cot", ["rollouts per step"]),
        ("sft", None, ["direct", "cot", "se-cot", "se-cot-tree"]),
        ("data", None, ["se-cot traces"]),
    ],
)
def test_both_sides_of_every_case_agree(
    name, trace, cases, base, data, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(sides, "HAS_VLLM", False)
    monkeypatch.setattr(sft.peer, "WAYS", sft.peer.WAYS[:1])
    known = {"model": trained(trace), "problems": data(trace) / "train.jsonl"} if trace else {}
    settings = BenchSettings.of(known | {"model": str(known.get("model", base)), "count": 2})
    inputs, met = Inputs(tmp_path, settings), []
    for part in BENCHMARKS[name]:
        for case in pkgutil.resolve_name(f"secot.bench.{part}")(inputs):
            met.append(case.case)
            ours, [theirs] = case.ours()(), [peer()() for peer in case.peers.values()]
            assert case.agree(ours, theirs) if case.agree else theirs.found > case.size
            if "always wrong" in case.case:
                assert ours.success == 0
            elif trace:
                assert min(ours.success, theirs.success) > 0.4
    assert met == cases


@pytest.mark.slow
def test_a_pretrained_model_is_fine_tuned_once_and_meets_new_problems(base, tmp_path, monkeypatch):
    data, recipe = fine_tuning._for_a_cpu("cot")
    monkeypatch.setattr(fine_tuning, "_for_a_cpu", lambda _: (data | {"count": 8}, recipe))
    inputs = Inputs(tmp_path, BenchSettings(model=str(base), cache=tmp_path / "cache"))
    model = inputs.checkpoint("cot", "se-cot")
    [weights] = (tmp_path / "cache").glob("*/model/model.safetensors")
    made = weights.stat().st_mtime_ns
    assert (inputs.checkpoint("cot"), weights.stat().st_mtime_ns) == (model, made)
    exam = inputs.exam(model, 8)
    assert exam.facts["pretrained"]
    assert training_keys(model).isdisjoint(content_key(exam.setup.task, p) for p in exam.problems)


@pytest.mark.slow
def test_only_a_model_that_secot_did_not_begin_is_pretrained(base, trained, tmp_path):
    assert model_facts(str(base))["pretrained"]
    assert not model_facts(str(trained("cot")))["pretrained"]
    shape_alone = BenchSettings(model=str(base), random_weights=True, count=1)
    assert not next(sft.sft(Inputs(tmp_path, shape_alone))).facts["pretrained"]
    refused("random_weights is for", "bench", "eval", "--random_weights", model=base)
