"""`check`, a dry run and SFT's balance of experts, for models of every kind."""

import json

import pytest
from support import SMALL, assert_same_weights, rows, run
from test_models import with_tokenizer

from secot.models.codec import Codec

QUICK = {"gemma2", "mamba"}
SLOW = {"gemma3", "gemma4_text", "gpt2", "gpt_neox", "granite", "mixtral", "qwen3_next"}


@pytest.mark.parametrize(
    "family", [*sorted(QUICK), *(pytest.param(f, marks=pytest.mark.slow) for f in sorted(SLOW))]
)
def test_check_and_a_dry_run_accept_what_sft_accepts(family, base, data, tmp_path, capsys):
    start = with_tokenizer(family, tmp_path / "base", base)
    options = {"model_name_or_path": start, "dataset_name": data("cot")}
    for more in ({}, {"use_peft": family != "mamba", "beta": 0.1, "examples_per_step": 2}):
        capsys.readouterr()
        run("check", "--json", output_dir=tmp_path / "out", **options | more)
        assert json.loads(capsys.readouterr().out)["estimates"]["fits"]
    study = {"tasks": {"gridworld": {"task_options": SMALL}}, "sft": {"model_name_or_path": start}}
    study |= {"methods": {"cot": {"data": {"trace": "cot"}}}, "data": {"count": 8}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    run("study", tmp_path / "study.yaml", "--dry-run", out=tmp_path / "study")
    assert "4 of 4 steps would run" in capsys.readouterr().out


@pytest.mark.slow
def test_sft_balances_experts_as_the_stock_trainer_does(base, data, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    shared = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 1, "warmup_steps": 0}
    shared |= {"max_grad_norm": 0, "per_device_train_batch_size": 8}
    ours = shared | {"dataset_name": data("cot"), "candidates": 1, "validation_count": 0}
    model = with_tokenizer("mixtral", tmp_path / "base", base)
    start = run("sft", model_name_or_path=model, output_dir=tmp_path / "start", **ours)
    out = run("sft", model_name_or_path=start, output_dir=tmp_path / "out", **ours)
    codec, table = Codec.load(str(start)), []
    for row in rows(data("cot") / "train.jsonl"):
        prompt = codec.prompt_ids(row["prompt"])
        reply = codec.completion_ids(row["completion"][0]["content"])
        mask = [0] * len(prompt) + [1] * len(reply)
        table.append({"input_ids": prompt + reply, "completion_mask": mask})
    config = SFTConfig(
        tmp_path / "stock", completion_only_loss=True, bf16=False, use_cpu=True, **shared
    )
    stock = SFTTrainer(str(start), config, train_dataset=Dataset.from_list(table))
    stock.train()
    stock.save_model(tmp_path / "stock")
    assert stock.aux_loss_enabled
    assert_same_weights(out, tmp_path / "stock", 1e-4)
