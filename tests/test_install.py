"""secot outside its checkout, and with a real pretrained model."""

import os
import shutil
import sys

import pytest
from support import ROOT, SMALL, document, execute, losses, rows, run, words

pytestmark = pytest.mark.slow
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
ALONE = ["--no-deps", "--no-build-isolation"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_and_the_recipes_run_from_an_installed_copy(tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        execute([*PIP, "wheel", *ALONE, copy], cwd=tmp_path)
        package = next(tmp_path.glob("*.whl"))
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            execute([*git, *step], cwd=copy)
        package = f"git+{copy.as_uri()}"
    execute([*PIP, "install", *ALONE, "--target", tmp_path / "site", package])
    there = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert (
        "/site/secot/"
        in execute([sys.executable, "-c", "import secot; print(secot)"], **there).stdout
    )
    changes = {
        "tasks": {"gridworld": {"tests": {"anywhere": None, "loops": None}}},
        "methods": dict.fromkeys(("direct", "cot", "se-cot")),
        "data": {"sizes": None, "count": 6},
        "sft": {"max_steps": 2},
        "eval": {"sizes": {"test": 2, "20x20": 1}, "block_tokens": 5},
    }
    secot = tmp_path / "site/bin/secot"
    execute([secot, *words("demo", set=changes, out="demo")], **there)
    assert "se-cot-tree" in (tmp_path / "demo/report/report.html").read_text()
    if source == "wheel":
        paths = {
            "model_name_or_path": "demo/models/se-cot-tree",
            "dataset_name": "demo/data/se-cot-tree",
        }
        execute(
            [
                secot,
                *words("sft", config="configs/sft/one-24gb-gpu.yaml", output_dir="lora", **paths),
            ],
            **there,
        )
        assert document(tmp_path / "lora/run.json")["settings"]["lora_r"] == 32


def test_smollm2_goes_through_training_export_and_evaluation(tmp_path):
    options = SMALL | {"prompt": "full", "train_size": 3}
    data = run(
        "data",
        task="gridworld",
        trace="direct",
        task_options=options,
        count=2,
        out=tmp_path / "data",
    )
    recipe = words(
        "",
        config="configs/sft/smollm2-135m.yaml",
        dataset_name=data,
        max_steps=6,
        logging_steps=1,
        output_dir=tmp_path / "model",
    )
    launch = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--num_processes",
        1,
        ROOT / "training/sft.py",
    ]
    execute([*launch, *recipe[1:]], cwd=tmp_path)
    assert losses(tmp_path / "model")[-1] < losses(tmp_path / "model")[0] / 3
    texts = []
    for engine in ("transformers", "vllm"):
        out = run(
            "eval",
            model=tmp_path / "model",
            problems=data / "train.jsonl",
            engine=engine,
            draft=False,
            max_new_tokens=20,
            out=tmp_path / engine,
        )
        texts.append([row["completion"] for row in rows(out / "samples.jsonl")])
    assert texts[0] == texts[1]
    assert texts[0][0].startswith("<answer>")
