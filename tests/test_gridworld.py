import re
from collections import Counter
from itertools import islice, product
from random import Random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WORLD, document, public, refused, rows, run, save

from secot.data.splits import split_problems
from secot.files import stable_hash
from secot.scratch.hook import augmented_columns
from secot.tasks import content_key, grade, load_task, read_problems
from secot.tasks.gridworld.generate import random_worlds, turned
from secot.tasks.gridworld.world import MOVES, cell_of
from secot.traces.format import DEAD, TraceFormat
from secot.traces.parser import parse_trace

TASK = load_task("gridworld")


@pytest.mark.parametrize(
    ("answer", "failure", "reached"),
    [
        ("up right right up", None, True),
        (" Up,\nRIGHT, right up ", None, True),
        ("up up right", "hit a wall", False),
        ("right up right up", "fell into a pit", False),
        ("left up right right up", "left the grid", True),
        ("up right right", "missed the goal", False),
        ("up down up right right up", "not shortest", True),
        ("up right right up down", "missed the goal", True),
        ("up right right upp", "unparsable", False),
        ("", "unparsable", False),
    ],
)
def test_checker(answer, failure, reached):
    world = TASK.parse(WORLD)
    assert grade(TASK, world, f"<answer>{answer}</answer>").failure == failure
    assert TASK.other_scores(world, answer, []) == {"reached": reached}


def test_the_last_answer_counts_and_a_cut_off_reply_never_does():
    world, right = TASK.parse(WORLD), "<answer>up right right up</answer>"
    assert grade(TASK, world, f"<answer>up</answer>{right} and so on").failure is None
    assert grade(TASK, world, f"{right}<answer>up</answer>").failure == "missed the goal"
    assert grade(TASK, world, right, cut_off=True).failure == "cut off"


@given(st.integers(0, 10**6), st.sampled_from(["tree", "scatter", "maze", "anywhere", "loops"]))
def test_the_checker_accepts_exactly_the_shortest_walks(seed, family):
    world = next(random_worlds(family, 3, 3, 20, Random(seed)))
    free = set(product(range(world.x, world.x + 3), range(world.y, world.y + 3)))
    free -= {*world.walls, *world.pits}
    walks = {(): world.start}
    while world.goal not in walks.values():
        steps = product(walks.items(), MOVES.items())
        walks = {(*walk, move): (x + dx, y + dy) for (walk, (x, y)), (move, (dx, dy)) in steps}
        tried, walks = walks, {walk: cell for walk, cell in walks.items() if cell in free}
        for walk, cell in tried.items():
            assert (TASK.check(world, " ".join(walk)).failure is None) == (cell == world.goal)


@pytest.mark.parametrize(
    ("family", "low", "high", "has_loops"),
    [
        ("tree", 0.33, 0.41, False),
        ("anywhere", 0.33, 0.41, False),
        ("loops", 0.22, 0.30, True),
        ("scatter", 0.15, 0.25, True),
    ],
)
def test_families_have_their_density(family, low, high, has_loops):
    worlds = list(islice(random_worlds(family, 12, 12, 20, Random(0)), 60))
    assert low < fmean(len(world.obstacles) / 144 for world in worlds) < high
    edges = [sum(len(list(w.exits(cell))) for cell in w.distances) // 2 for w in worlds]
    loops = [count >= len(w.distances) for count, w in zip(edges, worlds, strict=True)]
    assert loops == [has_loops] * 60


@pytest.mark.parametrize("family", ["anywhere", "loops"])
def test_no_place_or_direction_gives_the_start_or_the_goal_away(family):
    worlds = list(islice(random_worlds(family, 4, 4, 20, Random(0)), 400))
    assert all(TASK.parse(TASK.dump(world)) == world for world in worlds)
    for end in ("start", "goal"):
        places = Counter((getattr(w, end)[0] - w.x, getattr(w, end)[1] - w.y) for w in worlds)
        assert len(places) == 16
        assert max(places.values()) < 60
    first_moves = Counter(TASK.gold(world)[0].action for world in worlds)
    assert min(first_moves[move] for move in MOVES) > 60


def test_a_third_of_mixed_worlds_run_from_corner_to_corner():
    worlds = [next(random_worlds("mixed", 8, 8, 8, Random(seed))) for seed in range(300)]
    assert 75 < sum((w.start, w.goal) == ((0, 0), (7, 7)) for w in worlds) < 125


@pytest.mark.parametrize(
    ("options", "released"),
    [
        ({}, 0x610735CAD6FF655F),
        ({"family": "scatter"}, 0x69A708F2671D7134),
        ({"mazes": 0.5}, 0x647F98BB46D3FF1B),
    ],
)
def test_a_seed_draws_the_worlds_and_keys_that_it_drew_in_the_first_release(options, released):
    task = load_task("gridworld", options)
    drawn = [w for split in ("train", "test") for w, _ in split_problems(task, split, 0, range(20))]
    assert (
        stable_hash([[task.dump(world), content_key(task, world)] for world in drawn]) == released
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"wall": [[0, 1]]}, "unsolvable"),
        ({"wall": [[0, 0]]}, "start .* on a wall"),
        ({"goal": [5, 5]}, "outside the grid"),
        ({"pit": [[1, 2]]}, "both a wall and a pit"),
        ({"wall": [[1]]}, r"\[x, y\]"),
        ({"world_size_x": "3"}, "whole numbers"),
        ({"world_size_x": 10**5}, "sides run 1 to 200"),
    ],
)
def test_a_bad_world_is_named_and_nothing_is_written(tmp_path, change, cause):
    problems = save(tmp_path / "worlds.jsonl", [WORLD, WORLD | change])
    refused(f"row 2: .*{cause}", "data", task="gridworld", problems=problems, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_authors_worlds_are_read_as_published():
    worlds = [world for _, world in read_problems(TASK, public("gridworld/test_worlds.jsonl"))]
    assert len(worlds) == 600
    assert len(TASK.gold(worlds[0])) == 17


def test_decoys_stay_outside_the_grid():
    task = load_task("gridworld", {"prompt": "compact", "decoys": 300, "decoy_lines": 9})
    plain = set(task.prompt(task.parse(WORLD))[0]["content"].split(" from")[0].split(" #"))
    [turn] = augmented_columns(task, task.parse(WORLD), TraceFormat(), 0, 2)["prompt"]
    crowded = turn["content"]
    added = set(crowded.split(" from")[0].split(" #")) - plain
    inside = {f"({x}, {y})" for x in range(3) for y in range(3)}
    inside |= {f"({axis}={n})" for axis in "xy" for n in range(3)}
    assert added
    assert not added & inside


@pytest.mark.parametrize("direction", ["backward", "forward"])
def test_a_decoy_search_names_no_cell_of_the_grid_and_is_declared(tmp_path, direction):
    options = {"prompt": "compact", "decoy_starts": 20, "decoy_expansions": 50, "decoys_from": 2}
    sizes = {"train": 30, "validation": 5, "test": 0, "20x20": 0}
    shared = {"task": "gridworld", "sizes": sizes, "marked": True, "direction": direction}
    out = run("data", task_options=options, out=tmp_path / "decoys", **shared)
    plain = run("data", task_options={"prompt": "compact"}, out=tmp_path / "plain", **shared)
    assert rows(out / "validation.jsonl") == rows(plain / "validation.jsonl")
    pairs = list(zip(rows(out / "train.jsonl"), rows(plain / "train.jsonl"), strict=True))
    assert all(row == own for row, own in pairs[:2])
    assert sum("[SEP1]" in row["prompt"][0]["content"] for row, _ in pairs) > 15
    for row, own in pairs:
        assert row["completion"] == own["completion"]
        world, prompt = TASK.parse(row["problem"]), row["prompt"][0]["content"]
        named = map(cell_of, re.findall(r"(?:\n|from)(\(.*?\))", prompt))
        assert [cell for cell in named if cell in world] == [world.start]
    assert len(document(out / "card.json")["augmentations"]) == 2


def test_mazes_have_long_paths_in_small_grids_and_only_in_training():
    task = load_task("gridworld", {"mazes": 1})
    worlds = [task.parse(task.dump(w)) for w, _ in split_problems(task, "train", 0, range(200))]
    assert {side for w in worlds for side in (w.width, w.height)} == {8, 9, 10}
    assert max(w.distances[w.start] for w in worlds) >= 38  # The shortest path in 20x20.
    for split in ("validation", "test"):
        assert [*split_problems(task, split, 0, range(9))] == [
            *split_problems(TASK, split, 0, range(9))
        ]


def test_a_turned_world_is_of_the_largest_size_and_has_every_move_reversed():
    task = load_task("gridworld", {"turned": 0.5, "train_size": 5})
    worlds = [task.parse(task.dump(w)) for w, _ in split_problems(task, "train", 0, range(100))]
    upside_down = [world for world in worlds if world.start > world.goal]
    assert 35 < len(upside_down) < 65
    opposite = {"up": "down", "down": "up", "left": "right", "right": "left"}
    for world in upside_down:
        upright = turned(world)
        assert (world.width, world.height, upright.start) == (5, 5, (world.x, world.y))
        moves = [opposite[branch.action] for branch in task.gold(upright, "forward")]
        assert task.check(world, " ".join(moves)).failure is None


def test_a_depth_first_search_of_worlds_with_loops_is_refused(tmp_path):
    options = {"task": "gridworld", "task_options": {"mazes": 1}, "count": 100, "depth_first": True}
    refused("depth_first needs problems with only one", "data", out=tmp_path / "out", **options)


@given(st.integers(0, 10**6), st.sampled_from(["backward", "forward"]))
def test_decoy_blocks_agree_with_the_prompt_and_change_no_answer(seed, direction):
    task = load_task("gridworld", {"lookalikes": 0.5, "decoys": 20, "decoy_blocks": 10})
    world = next(task.draw("train", Random(seed)))
    tree_mode = TraceFormat(trace="se-cot-tree", direction=direction).resolve(task)
    row = augmented_columns(task, world, tree_mode, 0, seed)
    text = row["prompt"][-1]["content"].splitlines()[-1]
    listed = {(int(x), int(y)) for x, y in re.findall(r"\((\d+), (\d+)\)", text)}
    assert {cell for cell in listed if cell in world} == set(world.obstacles)
    columns, lines = (world.x - 1, world.x + world.width), (world.y - 1, world.y + world.height)
    blocks = parse_trace("\n".join(map("".join, row["decoy_blocks"])), tree_mode=True)
    assert len(blocks) == 10
    for line in (line for block in blocks for line in block.lines):
        x, y = cell_of(line.state)
        assert (x, y) not in world
        assert (line.marker == DEAD) == ((x, y) in listed or x in columns or y in lines)
