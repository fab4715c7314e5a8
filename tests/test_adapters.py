"""A LoRA adapter's folder stands for the model that peft makes of it."""

import shutil

import pytest
import torch
from families import stock_greedy, stock_logprobs, stock_model
from peft import LoraConfig, get_peft_model
from support import SMALL, base_model, document, losses, refused, rows, run
from transformers import AutoTokenizer

from secot.engines.base import Query, Request
from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings
from secot.files import write_json
from secot.models.attention import load_model
from secot.models.checkpoints import model_hash
from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint

PROMPT, REPLY = (9, 80, 200, 41, 7), (60, 61, 300)
KINDS = {
    "plain": {},
    "dora": {"use_dora": True, "use_rslora": True},
    "on-the-head": {"target_modules": ["q_proj", "lm_head"]},
    "on-the-embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "new-tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


def save_adapter(base, folder, kind="plain"):
    """The model that peft runs, unmerged."""
    model = stock_model(base)
    if kind == "new-tokens":
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"target_modules": "all-linear", "r": 4, "task_type": "CAUSAL_LM"} | KINDS[kind]
    model = get_peft_model(model, LoraConfig(**options)).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_adapter_is_pefts_model_also_once_it_is_saved(tmp_path, kind):
    base, adapter = base_model(tmp_path / "base", tied=True), tmp_path / "adapter"
    expected = stock_logprobs(save_adapter(base, adapter, kind), PROMPT, REPLY)
    assert not torch.allclose(stock_logprobs(stock_model(base), PROMPT, REPLY), expected, atol=0.01)
    load_model(str(adapter), "auto").save_pretrained(tmp_path / "merged")
    found = stock_logprobs(stock_model(tmp_path / "merged"), PROMPT, REPLY)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert (len(Codec.load(str(adapter)).encode("<new>")) == 1) == (kind == "new-tokens")


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_an_engine_runs_an_adapter(base, tmp_path, engine):
    peft = save_adapter(base, tmp_path, "new-tokens")
    with open_engine(str(tmp_path), EngineSettings(engine=engine)) as opened:
        [scores] = opened.score([Query(PROMPT, REPLY)])
        [reply] = opened.generate([Request(PROMPT, (), 12, ())])
    assert scores.logprobs == pytest.approx(stock_logprobs(peft, PROMPT, REPLY).tolist(), abs=1e-3)
    assert reply == stock_greedy(peft.get_base_model(), PROMPT, 12)


@pytest.mark.slow
def test_an_adapter_is_evaluated_probed_and_trained_further(trained, data, tmp_path):
    adapter = tmp_path / "adapter"
    peft, codec = save_adapter(trained("cot"), adapter), Codec.load(str(trained("cot")))
    assert not read_checkpoint(str(adapter))  # What its base was trained on says too little.
    table = rows(data("cot") / "train.jsonl")
    prompts = [codec.prompt_ids(row["prompt"]) for row in table]
    shared = {"model": adapter, "task": "gridworld", "task_options": SMALL, "shots": 0, "count": 1}
    shared |= {"problems": data("cot") / "train.jsonl", "max_new_tokens": 40}

    [sample] = rows(run("eval", out=tmp_path / "eval", **shared) / "samples.jsonl")
    greedy = codec.decode(stock_greedy(peft.get_base_model(), prompts[0], 40))
    assert sample["completion"] and greedy.startswith(sample["completion"])

    [probed] = rows(run("probe", rollouts=1, out=tmp_path / "probe", **shared) / "probe.jsonl")
    guidance = codec.encode("".join(text for text, _ in probed["tokens"]))
    nats = -stock_logprobs(peft, prompts[0], guidance).sum().item()
    assert probed["i_eff"] == pytest.approx(nats, abs=1e-3)

    recipe = {"max_steps": 1, "per_device_train_batch_size": 8, "logging_steps": 1}
    recipe |= {"candidates": 1, "validation_count": 0, "dataset_name": data("cot")}
    out = run("sft", model_name_or_path=adapter, output_dir=tmp_path / "sft", **recipe)
    replies = [codec.completion_ids(row["completion"][0]["content"]) for row in table]
    each = [stock_logprobs(peft, *pair) for pair in zip(prompts, replies, strict=True)]
    assert losses(out)[0] == pytest.approx(-torch.cat(each).mean().item(), rel=2e-3)
    assert not list(out.glob("adapter*"))


def test_an_adapters_hash_covers_its_base_and_its_settings(base, tmp_path):
    copy, adapter = shutil.copytree(base, tmp_path / "base"), tmp_path / "adapter"
    save_adapter(copy, adapter)
    hashes = {model_hash(str(adapter))}
    for path, change in (
        (copy / "config.json", {"rms_norm_eps": 1.0}),
        (adapter / "adapter_config.json", {"lora_alpha": 1}),
    ):
        write_json(path, document(path) | change)
        hashes.add(model_hash(str(adapter)))
    assert len(hashes) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": "./gone"}, "base model in .* no model folder ./gone"),
        ({"base_model_name_or_path": None}, "names no base_model_name_or_path"),
        ({"peft_type": "PREFIX_TUNING"}, "does not describe a LoRA adapter"),
        ({"target_modules": ["q_proj"]}, "cannot merge .* no place for"),
        ({"target_modules": ".*(_proj|lm_head)"}, "cannot merge .* lacks"),
        ({"r": 2}, "cannot merge .* size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(base, tmp_path, change, cause):
    save_adapter(base, adapter := tmp_path / "adapter")
    write_json(adapter / "adapter_config.json", document(adapter / "adapter_config.json") | change)
    refused(cause, "eval", model=adapter, task="gridworld", count=1, out=tmp_path / "out")
