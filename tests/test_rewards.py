"""`secot.rewards` under a stock `GRPOTrainer` and verl's convention, by the docs' examples."""

import importlib.util
import json
import pickle
import re

import numpy as np
import pytest
from support import ROOT, WORLD, rows

from secot import rewards
from secot.errors import UserError
from secot.rewards import compute_score, reward_for

TRL_EXAMPLE, VERL_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/rewards.md").read_text(), re.DOTALL
)
RIGHT, WRONG = "<answer>up right right up</answer>", "<answer>up</answer>"


@pytest.fixture
def runs(data, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/data").symlink_to(data("cot"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    return tmp_path / "runs"


def logged(trainer, key):
    return [row[key] for row in trainer.state.log_history if key in row]


def test_a_stock_trainer_is_rewarded_but_not_for_a_reply_that_it_cut_off(runs, trained):
    from trl import GRPOConfig, GRPOTrainer

    (runs / "sft").symlink_to(trained("cot"))
    exec(TRL_EXAMPLE, example := {})
    stock = example["trainer"]
    assert logged(stock, "rewards/correct/mean")[0] > 0.5

    # This budget holds the whole of a right reply but for its stop token.
    one = stock.train_dataset.select([0])
    reply = one[0]["completion"][0]["content"]
    budget = len(stock.processing_class.encode(reply, add_special_tokens=False))
    arguments = {"max_steps": 1, "bf16": False, "top_k": 1, "max_completion_length": budget}
    seen = []

    def record(completions, **_):
        seen.extend(completion[0]["content"] for completion in completions)
        return [0.0] * len(completions)

    trainer = GRPOTrainer(
        "runs/sft", [reward_for("gridworld"), record], GRPOConfig("runs/cut", **arguments), one
    )
    trainer.train()
    assert set(seen) == {reply}
    assert logged(trainer, "rewards/correct/mean") == [0]


def test_verl_can_load_and_call_the_score(runs):
    from datasets import Dataset

    exec(VERL_EXAMPLE, {})
    golds = [row["completion"][0]["content"] for row in rows(runs / "data/train.jsonl")]
    for path in (runs / "reward.py", rewards.__file__):
        specification = importlib.util.spec_from_file_location("custom_module", path)
        module = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(module)
        for row, gold in zip(Dataset.from_parquet("runs/train.parquet"), golds, strict=True):
            given = {
                "data_source": row["data_source"],
                "ground_truth": row["reward_model"]["ground_truth"],
                "extra_info": {"num_turns": None},
            }
            assert module.compute_score(solution_str=gold, **given) == 1.0
            assert module.compute_score(solution_str=gold[:-12], **given) == 0.0


def test_completions_and_problems_may_come_in_any_form():
    completions = [
        RIGHT,
        [{"role": "assistant", "content": RIGHT}],
        [{"role": "assistant", "content": [{"type": "text", "text": RIGHT}]}],
        [{"role": "assistant", "content": WRONG}, {"role": "tool", "content": RIGHT}],
        [{"role": "assistant", "reasoning_content": RIGHT, "content": None}],
    ]
    reward = pickle.loads(pickle.dumps(reward_for("gridworld")))
    arrays = {key: np.array(value) for key, value in WORLD.items()}
    for problem in (WORLD, json.dumps(WORLD), arrays):
        assert reward(completions=completions, problem=[problem] * 5) == [1, 1, 1, 0, 0]
        assert [compute_score("gridworld", text, problem) for text in (RIGHT, WRONG)] == [1, 0]


def test_the_nulls_that_a_table_adds_are_not_part_of_a_problem():
    import pyarrow

    theory = "Cats are cold. Sam is a cat."
    problems = [
        {"question": theory, "query": "True or false: Sam is cold.", "answer": "True"},
        {"context": theory, "question": "True or false? Sam is not cold.", "answer": "False"},
    ]
    padded = pyarrow.array(problems).to_pylist()
    assert padded[0]["context"] is None
    assert reward_for("prontoqa")(completions=["True"] * 2, problem=padded) == [1, 0]


def test_a_missing_or_malformed_problem_is_an_error_and_not_a_zero():
    with pytest.raises(UserError, match="`problem` column"):
        reward_for("gsm8k")(completions=["18"])
    with pytest.raises(UserError, match="must be a JSON object"):
        compute_score("gsm8k", "18", "18")


def test_a_data_file_alone_imports_no_task():
    with pytest.raises(UserError, match="import never_imported in the file"):
        compute_score("never_imported:Task", "", {})
    importlib.import_module("examples.jugs")
    puzzle = {"small": 3, "large": 5, "goal": 3}
    assert compute_score("examples.jugs:Jugs", "<answer>fill</answer>", puzzle) == 1
