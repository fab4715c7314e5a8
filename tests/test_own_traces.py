"""`secot data --traces`, and the notice about unreadable answers."""

import pytest
from support import SUMS, document, refused, rows, run, save

from secot.errors import Interrupted, UserError


def distilled(count=6):
    return [
        {"problem": problem, "completion": f"<think>\nHm.\n</think>\nSo **{3 * n - 2}** are left."}
        for n, problem in enumerate(SUMS[:count], 1)
    ]


def test_the_label_follows_the_traces_to_the_report(base, tmp_path):
    traces = distilled()
    traces[1]["completion"] = [
        {"role": "assistant", "reasoning_content": "Six.", "content": "#### 4"}
    ]
    file = save(tmp_path / "traces.jsonl", traces)
    data = run("data", task="gsm8k", traces=file, name="teacher", out=tmp_path / "data")
    texts = [row["completion"][0]["content"] for row in rows(data / "train.jsonl")]
    assert texts[:2] == [traces[0]["completion"], "<think>\nSix.\n</think>\n#### 4"]
    model = run(
        "sft",
        model_name_or_path=base,
        dataset_name=data,
        max_steps=1,
        output_dir=tmp_path / "model",
    )
    out = run("eval", model=model, problems=file, max_new_tokens=3, out=tmp_path / "eval")
    summary = document(out / "summary.json")
    assert (summary["traces"], summary["format"], summary["seen_in_training"]) == (
        "teacher",
        None,
        6,
    )
    report = run("report", out, failures=0, out=tmp_path / "report")
    assert document(report / "findings.json")["sections"][0]["table"][1][0] == "teacher"


def test_wrong_traces_are_refused_or_dropped_and_counted(tmp_path, capsys, monkeypatch):
    traces = distilled(40) * 6
    traces[2] = traces[2] | {"completion": "The answer is 99."}
    traces[210] = traces[210] | {"finish_reason": "length"}
    options = {
        "task": "gsm8k",
        "traces": save(tmp_path / "t.jsonl", traces),
        "out": tmp_path / "out",
    }
    refused("name go together", "data", **options)
    refused("row 3: .*wrong value.*--wrong drop", "data", name="t", **options)
    assert not (tmp_path / "out").exists()
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SECOT_STOP_FILE", str(tmp_path))
        run("data", name="t", wrong="drop", **options)
    out = run("data", name="t", wrong="drop", **options)
    assert "238 rows; dropped as wrong: 2 (1 wrong value, 1 cut off)" in capsys.readouterr().out
    assert len(rows(out / "train.jsonl")) == 238


@pytest.mark.parametrize(("unreadable", "shown"), [(2, 0), (4, 3)])
def test_many_unreadable_answers_are_pointed_out(tmp_path, capsys, unreadable, shown):
    answers = distilled(40)
    answers[:unreadable] = [
        row | {"completion": "Who \x1b[2J knows?"} for row in answers[:unreadable]
    ]
    run("score", task="gsm8k", answers=save(tmp_path / "a.jsonl", answers), out=tmp_path / "out")
    printed = capsys.readouterr().out
    assert (printed.count("knows?"), "10.0% of the answers are unreadable" in printed) == (
        shown,
        shown > 0,
    )
    assert "\x1b" not in printed


def test_edited_traces_keep_the_prompt_of_their_data_set(data, tmp_path):
    file = data("cot") / "train.jsonl"
    out = run("data", task="gridworld", traces=file, name="mine", out=tmp_path)
    assert rows(out / "train.jsonl") == rows(file)


def test_a_trace_is_one_whole_reply_of_the_assistant(tmp_path):
    def build(completion):
        file = save(tmp_path / "t.jsonl", [{"problem": SUMS[0], "completion": completion}])
        out = run("data", task="gsm8k", traces=file, name="t", out=tmp_path / "out")
        return rows(out / "train.jsonl")[0]["completion"][0]["content"]

    with pytest.raises(UserError, match="from 'user'"):
        build([{"role": "user", "content": "#### 1"}])
    with pytest.raises(UserError, match="runs past its end"):
        build("#### 1<|im_end|>\nQuestion: more?\n#### 5")
    assert build("Hm.\n</think>\n#### 1<|im_end|>") == "<think>\nHm.\n</think>\n#### 1"
