import json

import pytest
from support import execute, program

from secot.bench.timing import Case, measure


def test_the_sides_take_turns_against_the_fastest_peer_and_a_difference_shows():
    turns = []

    def side(name, work):
        return lambda: lambda: turns.append(name) or sum(range(work))

    peers = {"slow": side("slow", 10**7), "fast": side("fast", 10)}
    row = measure(Case("case", 1, 2, side("ours", 11), peers), repeats=2)
    assert turns == ["ours", "slow", "fast", "ours", "fast", "ours", "fast"]
    assert (row["peer"], row["agree"]) == ("fast", False)


@pytest.mark.slow
def test_json_rows_of_real_benchmarks_agree_with_their_peers():
    found = json.loads(execute(program("bench", "sft", "--json", "--only_small", repeats=1)).stdout)
    assert {row["name"] for row in found} == {"sft"}
    assert all(row["ratio"] > 0 and row["agree"] is not False for row in found)
