import json
import sys
import tracemalloc

import pytest
from support import (
    SMALL,
    SUMS,
    WORLD,
    document,
    execute,
    gsm8k_source,
    refused,
    rows,
    run,
    save,
    words,
)

from secot.tasks import content_key, load_task

TASK = load_task("gridworld")


def keys(path):
    return [content_key(TASK, TASK.parse(row["problem"])) for row in rows(path)]


def test_workers_change_no_byte(tmp_path):
    one, two = (
        run("data", task="gridworld", count=450, workers=n, out=tmp_path / str(n)) for n in (1, 2)
    )
    for name in ("train.jsonl", "card.json", "README.md"):
        assert (one / name).read_bytes() == (two / name).read_bytes()


def test_splits_are_disjoint_even_across_seeds_and_keep_their_sizes(tmp_path):
    sizes = {"train": 300, "validation": 100, "test": 100, "20x20": 3}
    first, second = (
        run(
            "data",
            task="gridworld",
            trace="direct",
            sizes=sizes,
            seed=seed,
            out=tmp_path / str(seed),
        )
        for seed in (0, 1)
    )
    train = set(keys(first / "train.jsonl"))
    for split in ("validation", "test"):
        assert not train & {*keys(first / f"{split}.jsonl"), *keys(second / f"{split}.jsonl")}
    splits = document(first / "card.json")["splits"]
    assert [splits[name]["measures"]["width"]["max"] for name in sizes] == [10, 10, 20, 20]
    assert splits["20x20"]["measures"]["height"]["min"] == 20
    assert splits["train"]["distinct"] == len(train) < 300  # Tiny grids repeat, and are counted.
    large = [
        {json.dumps(r["problem"]) for r in rows(f / "train.jsonl") if len(r["problem"]["wall"]) > 6}
        for f in (first, second)
    ]
    assert len(large[0]) > 50
    assert not large[0] & large[1]


def test_a_translated_world_is_the_same_problem():
    moved = WORLD | {
        "gridstart_x": 4,
        "start": [4, 0],
        "goal": [6, 2],
        "wall": [[5, 2]],
        "pit": [[5, 0]],
    }
    assert content_key(TASK, TASK.parse(moved)) == content_key(TASK, TASK.parse(WORLD))


def test_a_planted_duplicate_fails_the_build(tmp_path):
    source = gsm8k_source(tmp_path / "source")
    save(
        tmp_path / "source/test.jsonl",
        [SUMS[39], SUMS[3] | {"question": SUMS[3]["question"].upper()}],
    )
    refused(
        "share 1 problem.*test row 2",
        "data",
        task="gsm8k",
        trace="cot",
        task_options=source,
        out=tmp_path / "out",
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", [{"task": "game24"}, {"task": "gridworld", "task_options": {"train_size": 3}}]
)
def test_asking_for_more_problems_than_exist(tmp_path, options):
    refused("at most [0-9,]+ exist", "data", count=5000, out=tmp_path / "out", **options)


def test_memory_does_not_grow_with_the_traces(tmp_path):
    peaks = []
    for count in (50, 400, 1600):
        tracemalloc.start()
        run(
            "data",
            task="gridworld",
            task_options=SMALL,
            count=count,
            workers=1,
            out=tmp_path / str(count),
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < (tmp_path / "1600/train.jsonl").stat().st_size / 5


def test_given_problems_are_all_kept_in_order_however_they_were_saved(tmp_path):
    worlds = [WORLD, WORLD | {"pit": []}, WORLD]
    text = "\ufeff" + "\r\n\r\n".join(json.dumps({"question": world}) for world in worlds)
    (tmp_path / "worlds.jsonl").write_bytes(text.encode())
    out = run(
        "data",
        task="gridworld",
        problems=tmp_path / "worlds.jsonl",
        split="test",
        out=tmp_path / "out",
    )
    assert [row["problem"] for row in rows(out / "test.jsonl")] == worlds


def test_a_stock_loader_reads_a_data_set(data, tmp_path):
    from datasets import Dataset
    from trl.data_utils import is_conversational

    table = Dataset.from_json(str(data("se-cot") / "train.jsonl"), cache_dir=str(tmp_path))
    assert table.column_names == ["id", "problem", "prompt", "completion"]
    assert is_conversational(table[0])


def test_data_scores_reports_and_the_mdp_need_no_torch(tmp_path):
    commands = [
        words("data", task="gridworld", count=3, out="data"),
        words("score", task="gridworld", answers="data/train.jsonl", out="score"),
        words("show", "score"),
        words("report", "score", out="report"),
        words("mdp", dims=3, branching=3, temperature=1, horizon=5, distance=2),
    ]
    code = (
        f"import sys, secot.cli\nfor c in {commands}: secot.cli.run(c)\nprint('torch' in "
        "sys.modules)"
    )
    assert execute([sys.executable, "-c", code], cwd=tmp_path).stdout.endswith("False\n")
