import shutil
from math import exp

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CHAT_TEMPLATE,
    SMALL,
    WORLD,
    assert_same_weights,
    base_model,
    document,
    losses,
    plain_logprobs,
    public,
    random_model,
    refused,
    rows,
    run,
    save,
    weights,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from secot.errors import Interrupted, UserError
from secot.models.attention import load_model
from secot.models.codec import Codec
from secot.models.packing import Continuation, Family, Packing
from secot.traces.format import MARKERS
from secot.traces.parser import split_blocks
from secot.training import sft_start, sft_trainer
from secot.training.batches import cut_rows
from secot.training.corpus import Corpus, TokenStore, encode, tokenize
from secot.training.sampler import StepSampler
from secot.training.selection import validation_shares
from secot.training.sft import SftSettings

QUICK = {"candidates": 1, "validation_count": 0, "logging_steps": 1}


def sft(model, folder, out, **options):
    return run(
        "sft", model_name_or_path=model, dataset_name=folder, output_dir=out, **QUICK | options
    )


@pytest.fixture(scope="module")
def one_world(once):
    def build(out):
        problems = save(out.with_suffix(".jsonl"), [WORLD])
        run("data", task="gridworld", trace="cot", task_options=SMALL, problems=problems, out=out)

    return once("one-world", build)


@pytest.mark.parametrize(
    ("template", "tied", "lora"),
    [
        (None, False, False),
        (None, True, True),
        (CHAT_TEMPLATE, False, True),
        (CHAT_TEMPLATE, True, False),
    ],
    ids=["base", "base-tied-lora", "chat-lora", "chat-tied"],
)
def test_an_overfitted_export_stops_by_itself_in_stock_transformers(
    one_world, tmp_path, template, tied, lora
):
    base = base_model(
        tmp_path / "base", "qwen2" if tied else "llama", tied, template, dead_rows=True
    )
    out = sft(
        base,
        one_world,
        tmp_path / "out",
        max_steps=60,
        learning_rate=0.01,
        use_peft=lora,
        lr_scheduler_type="constant",
    )
    [row] = rows(one_world / "train.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    assert tuple(prompt) == Codec.load(str(out)).prompt_ids(row["prompt"])
    assert prompt.count(tokenizer.bos_token_id) == 1
    assert [len(tokenizer.encode(m, add_special_tokens=False)) for m in MARKERS] == [1] * 4
    model = AutoModelForCausalLM.from_pretrained(out)
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=200)[0, len(prompt) :].tolist()
    assert tokenizer.decode(reply) == row["completion"][0]["content"] + (
        "<|done|>" if template else "<|eos|>"
    )
    assert exp(plain_logprobs(out, prompt, reply)[-1]) > 0.99
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("tied", [True, False])
def test_a_merged_lora_export_has_the_loss_of_the_model_in_training(one_world, tmp_path, tied):
    base = base_model(tmp_path / "base", tied=tied)
    options = {"use_peft": True, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    out = sft(
        base,
        one_world,
        tmp_path / "out",
        max_steps=4,
        candidates=4,
        keep_candidates=True,
        **options,
    )
    [row], codec = rows(one_world / "train.jsonl"), Codec.load(str(out))
    ids = codec.prompt_ids(row["prompt"]), codec.completion_ids(row["completion"][0]["content"])
    after_three = -sum(plain_logprobs(out / "steps/3", *ids)) / len(ids[1])
    assert after_three == pytest.approx(losses(out)[3], abs=2e-3)


def test_qwens_real_tokenizer_and_terminator(one_world, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(public("qwen2.5/0.5B"))
    random_model("qwen2", tokenizer, tied=True).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    out = sft(tmp_path / "base", one_world, tmp_path / "out", max_steps=1, learning_rate=0)
    [row], codec = rows(one_world / "train.jsonl"), Codec.load(str(out))
    terminator = tokenizer.convert_tokens_to_ids("<|im_end|>")
    ids = codec.prompt_ids(row["prompt"]), codec.completion_ids(row["completion"][0]["content"])
    assert ids[1][-1] == terminator in codec.stop_ids
    assert terminator in document(out / "generation_config.json")["eos_token_id"]
    assert codec.decode(ids[1]) == row["completion"][0]["content"]
    assert losses(out)[0] == pytest.approx(-sum(plain_logprobs(out, *ids)) / len(ids[1]), rel=1e-3)


def test_a_trace_one_token_too_long_is_refused_or_counted(base, data, tmp_path):
    corpus = Corpus.open(data("se-cot"), None)
    encoded = encode(Codec.load(str(base)).with_markers(), list(corpus.examples()), False)
    lengths = [row.length for row in encoded]
    options = {
        "model_name_or_path": base,
        "dataset_name": corpus.folder,
        "max_steps": 1,
        "max_length": max(lengths) - 1,
        **QUICK,
    }
    refused(f"has {max(lengths):,} tokens", "sft", output_dir=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    record = document(
        run("sft", output_dir=tmp_path / "out", too_long="drop", **options) / "secot.json"
    )
    assert (
        sum(record["dropped_by_size"].values())
        == lengths.count(max(lengths))
        == 8 - record["examples"]
    )


def test_packed_branches_see_only_their_prompt_and_themselves(base):
    model = load_model(str(base), "float32")
    families = [
        Family(
            (5, 6, 7),
            [Continuation((8, 9)), Continuation((10, 11, 12), 1), Continuation((4,) * 200)],
        ),
        Family((13,), [Continuation((14, 15)), Continuation((16,))]),
        Family((17, 18), [Continuation((19, 20, 21))]),
    ]
    alone = [
        p
        for prompt, branches, _ in families
        for ids, written in branches
        for p in plain_logprobs(base, prompt, ids)[written:]
    ]
    assert Packing(families).logprobs(model, model.config.vocab_size)[0].tolist() == pytest.approx(
        alone, abs=1e-4
    )


def test_a_gap_moves_every_later_position_and_nothing_else():
    branches = [Continuation((8, 9, 10)), Continuation((11,))]
    plain, spaced = (
        Packing([Family((5, 6, 7), branches, gaps)]) for gaps in ([], [(2, 9), (4, 50)])
    )
    assert plain.positions.tolist() == [[0, 1, 2, 3, 4, 2]]
    assert spaced.positions.tolist() == [[0, 1, 11, 12, 63, 11]]
    assert torch.equal(plain.ids, spaced.ids) and torch.equal(plain.targets, spaced.targets)


def test_position_gaps_fall_between_steps_and_within_the_context(base, data, tmp_path):
    paths = {"model_name_or_path": str(base), "dataset_name": data("se-cot")}
    settings = SftSettings.of(paths | {"output_dir": tmp_path, "position_gaps": 10**6})
    settings.work.mkdir()
    checkpoint = sft_start.prepare(settings, Corpus.open(data("se-cot"), None))
    assert "skip up to 1,000,000 positions" in checkpoint.origin.augmentations[0]
    trainer, cuts = sft_trainer.build(settings, settings.config()), []
    for row in range(8):
        [packing] = trainer.passes(trainer.data_collator([{"row": row}])["batch"].rows)
        assert packing.positions.max() < 2048
        for place in (packing.positions[0].diff() > 1).nonzero()[:, 0]:
            last = trainer.processing_class.decode(packing.ids[0, place])
            cuts.append("prompt" if place + 1 == packing.places[0] else last)
    assert set(cuts) == {"prompt", "[SEP3]"}


def test_joined_tokens_shorten_a_trace_and_a_model_writes_it_whole(tmp_path):
    problems = save(tmp_path / "world.jsonl", [WORLD])
    options = {"task": "gridworld", "task_options": SMALL, "marked": True, "problems": problems}
    folder = run("data", out=tmp_path / "data", **options)
    recipe = {"config": "configs/sft/tiny.yaml", "max_steps": 60, "tiny": {"joined": True}}
    model = sft("tiny", folder, tmp_path / "model", **recipe)
    assert len(Codec.load(str(model)).encode("(2, 1)[SEP1]\ndown\n(2, 3)[SEP2][SEP3]")) == 5
    out = run("eval", model=model, problems=problems, draft=False, out=tmp_path / "eval")
    [row] = rows(folder / "train.jsonl")
    assert rows(out / "samples.jsonl")[0]["completion"] == row["completion"][0]["content"]


SGD = {"optim": "sgd", "learning_rate": 0.5, "max_steps": 1, "warmup_steps": 0, "max_grad_norm": 0}


def test_gradients_equal_the_stock_trainers_however_a_batch_is_cut(base, data, tmp_path):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    start = sft(base, data("se-cot"), tmp_path / "start", max_steps=1)
    outs = [
        sft(
            start,
            data("se-cot"),
            tmp_path / str(size),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=8 // size,
            **SGD | {"bf16": False},
        )
        for size in (8, 2, 1)
    ]
    codec, table = Codec.load(str(start)), []
    for row in rows(data("se-cot") / "train.jsonl"):
        prompt, completion = (
            codec.prompt_ids(row["prompt"]),
            codec.completion_ids(row["completion"][0]["content"]),
        )
        table.append(
            {
                "input_ids": prompt + completion,
                "completion_mask": [0] * len(prompt) + [1] * len(completion),
            }
        )
    config = SFTConfig(
        tmp_path / "stock",
        per_device_train_batch_size=8,
        completion_only_loss=True,
        max_length=None,
        bf16=False,
        use_cpu=True,
        **SGD,
    )
    stock = SFTTrainer(str(start), config, train_dataset=Dataset.from_list(table))
    stock.train()
    stock.save_model(tmp_path / "stock")
    assert (
        weights(outs[0])["lm_head.weight"] - weights(start)["lm_head.weight"]
    ).abs().max() > 1e-3
    for out in outs:
        assert_same_weights(out, tmp_path / "stock", 1e-5)


@pytest.mark.slow
def test_small_updates_survive_a_bfloat16_checkpoint_and_bfloat16_compute(
    base, one_world, tmp_path
):
    half = shutil.copytree(base, tmp_path / "half")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(half)
    options = {
        "learning_rate": 1e-6,
        "max_steps": 10,
        "export_dtype": "float32",
        "lr_scheduler_type": "constant",
    }
    name = "model.layers.0.mlp.up_proj.weight"
    moved = [
        weights(sft(half, one_world, tmp_path / str(bf16), bf16=bf16, **options))[name]
        - weights(half)[name]
        for bf16 in (True, False)
    ]
    assert torch.cosine_similarity(moved[0].flatten(), moved[1].flatten(), 0) > 0.95
    assert 0.95 < moved[0].norm() / moved[1].norm() < 1.05


@pytest.mark.parametrize(
    "options", [{"use_peft": True, "lora_dropout": 0.1}, {"muon_learning_rate": 0.01}], ids=str
)
@pytest.mark.slow
def test_resuming_in_a_later_epoch_equals_an_unbroken_run(
    base, data, tmp_path, monkeypatch, options
):
    options = options | {"max_steps": 7, "per_device_train_batch_size": 3, "learning_rate": 0.01}
    unbroken = sft(base, data("cot"), tmp_path / "unbroken", **options)
    monkeypatch.setenv(
        "SECOT_STOP_FILE", str(tmp_path)
    )  # It exists, so each attempt takes one step.
    for step in range(1, 5):
        with pytest.raises(Interrupted, match=f"step {step}"):
            sft(base, data("cot"), tmp_path / "broken", **options)
    refused("unfinished", "eval", model=tmp_path / "broken", out=tmp_path / "eval")
    monkeypatch.delenv("SECOT_STOP_FILE")
    resumed = sft(base, data("cot"), tmp_path / "broken", **options)
    assert_same_weights(resumed, unbroken)
    assert losses(resumed, "train_loss") == losses(unbroken, "train_loss") != []
    assert losses(resumed, "learning_rate") == losses(unbroken, "learning_rate")


def test_the_snapshot_with_the_best_validation_success_is_exported(data, trained, tmp_path):
    # The model already solves the validation worlds, and training on others makes it forget.
    folder = run(
        "data",
        task="gridworld",
        task_options=SMALL,
        sizes={"train": 4, "validation": 1, "test": 0, "5x5": 0},
        trace="direct",
        out=tmp_path / "data",
    )
    known = run(
        "data",
        task="gridworld",
        task_options=SMALL,
        problems=folder / "validation.jsonl",
        trace="direct",
        out=tmp_path / "known",
    )
    start = sft(trained("direct"), known, tmp_path / "start", max_steps=30, learning_rate=0.003)
    (start / "secot.json").unlink()
    options = {
        "max_steps": 30,
        "learning_rate": 0.01,
        "warmup_steps": 29,
        "candidates": 10,
        "keep_candidates": True,
    }
    out = sft(
        start,
        folder,
        tmp_path / "out",
        validation_count=1,
        validation={"max_new_tokens": 30},
        **options,
    )
    record = document(out / "secot.json")
    assert (
        record["step"] == max(point["step"] for point in record["validation"] if point["rate"]) < 30
    )
    assert_same_weights(out, out / f"steps/{record['step']}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lerning_rate": 1}, "did you mean 'learning_rate'"),
        ({"packing": True}, "packing cannot be set"),
        ({"model_name_or_path": "./absent"}, "no model folder"),
        ({"lr_scheduler_type": "wavy"}, "wavy"),
    ],
)
def test_bad_settings_are_refused_by_training_and_by_check(base, data, tmp_path, options, cause):
    options = {
        "model_name_or_path": base,
        "dataset_name": data("cot"),
        "output_dir": tmp_path / "out",
        **options,
    }
    for command in ("check", "sft"):
        refused(cause, command, **options)
    assert not (tmp_path / "out").exists()


def test_in_bfloat16_a_cpu_attends_as_in_float32(base):
    model = load_model(str(base), "float32")
    branches = [Continuation(tuple(range(n, n + 90)), 2) for n in range(5)]
    packing = Packing([Family((5, 6, 7, 8), branches), Family((9, 4), branches[:1])])
    exact = packing.logprobs(model, model.config.vocab_size)[0]
    with torch.autocast("cpu", torch.bfloat16):
        rounded = packing.logprobs(model, model.config.vocab_size)[0]
    assert packing._biases or torch.cuda.is_available()
    assert rounded.tolist() == pytest.approx(exact.tolist(), abs=0.05)


def trained_rows(model, folder, out, **options):
    """Each micro-batch of an epoch, as the numbers of its rows."""
    paths = {"model_name_or_path": str(model), "dataset_name": folder, "output_dir": out}
    settings = SftSettings.of(paths | options)
    settings.work.mkdir(parents=True)
    sft_start.prepare(settings, Corpus.open(folder, None))
    return list(sft_trainer.build(settings, settings.config()).get_train_dataloader().batch_sampler)


def test_rebalanced_batches_follow_the_seed(base, data, tmp_path):
    options = {"train_sampling_strategy": "batch_rebalance"}
    first, again, other = (
        trained_rows(base, data("cot"), tmp_path / str(n), seed=seed, **options)
        for n, seed in enumerate((0, 0, 1))
    )
    assert first == again != other


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 9), st.integers(1, 90))
def test_any_number_of_processes_takes_the_same_steps(examples, most, processes, count):
    if examples < processes:
        with pytest.raises(UserError, match=f"--examples_per_step {processes}"):
            cut_rows(examples, most, processes)
        return
    lengths = [row * 37 % 11 for row in range(count)]

    def steps(processes):
        batches = cut_rows(examples, most, processes)
        ranks = [StepSampler(lengths, batches, processes, rank, 7) for rank in range(processes)]
        assert {len(list(sampler)) for sampler in ranks} == {len(ranks[0])}
        found = [[] for _ in range(ranks[0].steps)]
        for number, batch in (pair for sampler in ranks for pair in enumerate(sampler)):
            assert 1 <= len(batch) <= most
            found[number // batches.accumulation] += [row for row in batch if row < count]
        return list(map(sorted, found))

    assert steps(processes) == steps(1)
    assert sorted(row for step in steps(processes) for row in step) == list(range(count))
    assert all(len(step) == examples for step in steps(processes)[:-1])


def test_tree_mode_trains_on_the_chosen_blocks_and_the_decoy_blocks(base, tmp_path):
    options = {"train_size": 5, "lookalikes": 0.5, "decoy_blocks": 3}
    drawn = {"task": "gridworld", "task_options": options, "count": 4}
    folder = run("data", trace="se-cot-tree", out=tmp_path / "data", **drawn)
    refused("for tree mode", "data", trace="cot", out=tmp_path / "cot", **drawn)
    corpus, codec = Corpus.open(folder, None), Codec.load(str(base)).with_markers()
    with (tmp_path / "tokens").open("wb") as file:
        tokenize(corpus, codec, 2048, file, max_blocks=4)
    store = TokenStore(tmp_path / "tokens")
    for number, example in enumerate(corpus.examples()):
        texts = [codec.decode(ids.tolist()) for ids, _ in store[number].branches]
        real = ["".join(block) for block in split_blocks(example.completion)]
        assert texts[-3:] == ["".join(block) for block in example.extra_blocks]
        assert (texts[0], texts[-4], len(texts)) == (real[0], real[-1], min(4, len(real)) + 3)
        assert set(texts[:-3]) <= set(real)
    out = sft(base, folder, tmp_path / "out", max_steps=1, max_blocks=4)
    assert len(document(out / "secot.json")["augmentations"]) == 3


@pytest.mark.slow
def test_every_phase_after_training_stops_on_request_and_goes_on(base, data, tmp_path, monkeypatch):
    options = {"max_steps": 2, "candidates": 2, "validation_count": 2, "bf16": True}
    options |= {"validation": {"chunk": 1, "max_new_tokens": 5}}
    unbroken = sft(base, data("cot"), tmp_path / "unbroken", **options)
    monkeypatch.setenv("SECOT_STOP_FILE", str(tmp_path))
    out, stops = tmp_path / "broken", []
    while not (out / "secot.json").exists():
        try:
            sft(base, data("cot"), out, **options)
        except Interrupted as stop:
            stops.append(str(stop).partition(";")[0].removeprefix("saved "))
            if stops[-1] == "the trained weights":
                assert not (out / "work/checkpoints").exists()
                snapshot = torch.load(out / "work/snapshots/1.pt")
                assert {tensor.dtype for tensor in snapshot.values()} == {torch.bfloat16}
        assert len(stops) < 30
    assert stops[:4] == [
        *("at step 1", "the trained weights"),
        *("the export of step 1", "the export of step 2"),
    ]
    assert {"the model's answers so far", "the validation of step 2"} <= set(stops)
    assert_same_weights(out, unbroken)
    assert document(out / "secot.json") == document(unbroken / "secot.json")


def test_validation_is_given_room_for_a_trace_and_not_the_whole_context(base, data, tmp_path):
    out = sft(base, data("direct"), tmp_path / "out", max_steps=1, validation_count=1)
    assert document(out / "secot.json")["validation_budget"]["max_new_tokens"] < 200


@given(st.integers(1, 25), st.integers(1, 50), st.integers(1, 64))
def test_validation_covers_every_problem_and_keeps_every_gpu_busy(count, problems, processes):
    shares = validation_shares(range(count), problems, processes)
    assert len(shares) == max(count, min(processes, count * problems))
    for step in range(count):
        parts = [range(problems)[s.part :: s.parts] for s in shares if s.step == step]
        assert all(parts)
        assert sorted(number for part in parts for number in part) == list(range(problems))


@pytest.mark.slow
def test_a_model_stays_until_its_replacement_is_complete(base, data, tmp_path, monkeypatch):
    out = sft(base, data("cot"), tmp_path / "out", max_steps=2, candidates=2, keep_candidates=True)
    (out / "model-backup.safetensors").touch()
    old = (out / "model.safetensors").read_bytes()
    with pytest.raises(UserError, match="too long"):
        sft(base, data("cot"), out, overwrite=True, max_length=10)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setenv("SECOT_STOP_FILE", str(tmp_path))
        sft(base, data("cot"), out, overwrite=True, max_steps=3)
    assert (out / "model.safetensors").read_bytes() == old
    assert document(out / "run.json")["status"] == "complete"
    sft(base, data("cot"), out, overwrite=True, max_steps=3)
    assert document(out / "run.json")["training"]["resumed_from"] == "checkpoint-1"
    assert document(out / "secot.json")["step"] == 3
    assert (out / "model-backup.safetensors").exists() and not (out / "steps").exists()


def test_a_trained_run_whose_validation_fails_is_finished_by_another_engine(base, data, tmp_path):
    options = {"max_steps": 1, "validation_count": 1}
    with pytest.raises(UserError, match="shard 0 ended"):
        sft(base, data("direct"), tmp_path, validation={"shard_launcher": "false"}, **options)
    trained = (tmp_path / "work/steps/1/model.safetensors").read_bytes()
    sft(base, data("direct"), tmp_path, validation={"engine": "transformers"}, **options)
    assert (tmp_path / "model.safetensors").read_bytes() == trained
