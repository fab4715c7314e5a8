"""The demo's plan. `test_install.py` runs it."""

from support import WORLD, save

from secot.study.cell import schedule_study
from secot.study.design import read_design
from secot.study.run import DemoSettings, demo_changes

METHODS = ["se-cot", "cot", "direct", "se-cot-tree"]


def plan(folder, **options):
    changes = demo_changes(DemoSettings.of({"out": folder, **options}))
    schedule = schedule_study(read_design("configs/studies/demo.yaml", None, changes), folder)
    for step in schedule.steps.values():
        step.settings().refuse_unused()
    return schedule


def test_every_method_answers_three_families(tmp_path):
    results = plan(tmp_path).results
    assert [(label, step.values["task_options"]["family"]) for label, step in results] == [
        (method, family) for method in METHODS for family in ("tree", "anywhere", "loops")
    ]


def test_a_file_of_worlds_is_answered_once_by_the_same_models(tmp_path):
    worlds = save(tmp_path / "worlds.jsonl", [WORLD])
    own, given = plan(tmp_path), plan(tmp_path, problems=worlds)
    assert [label for label, _ in given.results] == METHODS
    for method, step in given.results:
        assert step.values["problems"] == str(worlds)
        assert step.values["model"] == str(own.links[f"models/{method}"].folder)


def test_a_change_to_a_section_reaches_every_recipe(tmp_path):
    changes = {"sft": {"max_steps": 7}, "methods": {"cot": {"sft": {"max_steps": 9}}}}
    links = plan(tmp_path, seed=3, set=changes).links
    recipes = [links[f"models/{method}"].values for method in METHODS]
    assert [recipe["max_steps"] for recipe in recipes] == [7, 9, 7, 7]
    assert {recipe["seed"] for recipe in recipes} == {3}
