import json
import pkgutil

import pytest
from support import execute, program, refused

from secot.bench import inference
from secot.bench.inputs import Inputs
from secot.bench.run import BENCHMARKS
from secot.bench.timing import Case, Timed, measure


@pytest.mark.slow
def test_the_sides_take_turns_against_the_fastest_peer_and_a_difference_shows():
    turns = []

    def side(name, work):
        return lambda: lambda: turns.append(name) or sum(range(work))

    peers = {"slow": side("slow", 10**6), "fast": side("fast", 10)}
    row = measure(Case("case", 1, 2, side("ours", 11), peers), repeats=2)
    assert turns == ["ours", "slow", "fast", "ours", "fast", "ours", "fast"]
    assert (row["peer"], row["agree"]) == ("fast", False)


def test_work_that_times_itself_needs_no_turn_to_warm_up():
    def side(seconds):
        return lambda: lambda: Timed(seconds, "same")

    row = measure(Case("case", 1, 2, side(2), {"peer": side(5)}, facts={"pretrained": True}), 1)
    assert (row["ratio"], row["turns"], row["agree"], row["pretrained"]) == (2.5, 1, True, True)


@pytest.mark.slow
def test_json_rows_of_real_benchmarks_agree_with_their_peers():
    command = program("bench", "sft", "--json", "--only_small", repeats=1)
    found = json.loads(execute(command).stdout)
    assert [row["case"] for row in found] == ["direct", "cot", "se-cot", "se-cot-tree"]
    assert all(row["ratio"] > 0 and row["agree"] and row["pretrained"] is False for row in found)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(BENCHMARKS.keys() - {"sft"}))
def test_the_first_case_of_every_other_benchmark_runs(name, data, trained, tmp_path, monkeypatch):
    class Small(Inputs):
        known = data("cot") / "train.jsonl"

        def trained(self, trace, steps=0):
            return str(trained(trace))

    monkeypatch.setattr(inference, "HAS_VLLM", False)
    cases = pkgutil.resolve_name(f"secot.bench.{BENCHMARKS[name]}")
    case = next(cases(Small(tmp_path, None, None, None)))
    ours, theirs = case.ours()(), next(iter(case.peers.values()))()()
    assert case.agree(ours, theirs) if case.agree else theirs > case.size


def test_only_a_model_that_secot_did_not_begin_is_pretrained(base, trained, tmp_path):
    for model, expected in ((str(base), True), (str(trained("cot")), False)):
        inputs = Inputs(tmp_path, model, None, None)
        assert inputs.is_pretrained(inputs.base) == expected
    shape_alone = Inputs(tmp_path, str(base), None, None, random_weights=True)
    assert not shape_alone.is_pretrained(shape_alone.base)
    refused("random_weights is for", "bench", "eval", "--random_weights", model=base)
