"""Each task, and the example of a user's own, from data to a report."""

import pytest
from support import ROOT, document, gsm8k_source, rows, run

JUGS = "examples.jugs:Jugs"
TINY = {"config": "configs/sft/tiny.yaml", "max_steps": 2, "candidates": 1, "validation_count": 0}


@pytest.mark.parametrize(
    ("task", "axis"),
    [("game24", "numbers"), ("gsm8k", "steps"), ("prontoqa", "hops"), (JUGS, "large")],
)
def test_from_data_to_a_report(tmp_path, capsys, task, axis):
    options = {"gsm8k": gsm8k_source(tmp_path), "prontoqa": {"train_hops": 2, "test_hops": 3}}
    for trace in ("direct", "cot", "se-cot"):
        more = (
            {"proposer": tmp_path / "models/cot", "step_tokens": 4}
            if (task, trace) == ("gsm8k", "se-cot")
            else {}
        )
        data = run(
            "data",
            task=task,
            task_options=options.get(task, {}),
            trace=trace,
            count=4,
            out=tmp_path / trace,
            **more,
        )
        model = run(
            "sft", task=task, dataset_name=data, output_dir=tmp_path / "models" / trace, **TINY
        )
        run(
            "eval",
            task=task,
            model=model,
            sizes={"test": 2},
            max_new_tokens=10,
            out=tmp_path / "evals" / trace,
        )
    page = (
        run("report", tmp_path / "evals", task=[task], out=tmp_path / "report") / "report.html"
    ).read_text()
    assert f"Success by {axis}" in page
    assert all(f"<td>{trace}</td>" in page for trace in ("direct", "cot", "se-cot"))
    gold = run("score", task=task, answers=data / "train.jsonl", out=tmp_path / "gold")
    assert document(gold / "summary.json")["correct"] == 4
    run("show", data, task=task)
    assert "correct" in capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_a_users_task_gets_the_other_commands_too(tmp_path):
    assert len((ROOT / "examples/jugs.py").read_text().splitlines()) < 100
    models = {}
    for trace in ("cot", "se-cot-tree"):
        data = run("data", task=JUGS, trace=trace, count=4, out=tmp_path / trace)
        settings = TINY | {
            "task": JUGS,
            "dataset_name": data,
            "output_dir": tmp_path / f"model-{trace}",
            "max_steps": 150,
        }
        run("check", **settings)
        models[trace] = run("sft", **settings)
    known = {"task": JUGS, "problems": data / "train.jsonl"}
    assert (
        document(
            run(
                "eval", model=models["se-cot-tree"], block_tokens=40, out=tmp_path / "eval", **known
            )
            / "summary.json"
        )["correct"]
        >= 3
    )
    plan = run(
        "probe",
        model=models["cot"],
        rollouts=4,
        max_new_tokens=300,
        rare_effort=0,
        out=tmp_path / "probe",
        **known,
    )
    options = {
        "max_steps": 1,
        "no_signal_steps": 0,
        "max_completion_length": 20,
        "validation_count": 0,
    }
    out = run(
        "grpo",
        task=JUGS,
        model_name_or_path=models["cot"],
        plan=plan,
        output_dir=tmp_path / "grpo",
        **options,
    )
    assert document(out / "secot.json")["examples"] == len(rows(plan / "plan.jsonl")) == 4
