"""What only a GPU runs: FlashAttention on packed rows, bfloat16 training, and NCCL."""

import sys
from random import Random

import pytest
import torch
from support import (
    ROOT,
    document,
    execute,
    free_port,
    losses,
    plain_logprobs,
    program,
    public,
    random_model,
    run,
    words,
)
from transformers import AutoTokenizer

from secot.models.attention import load_model
from secot.models.packing import Continuation, Family, Packing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

STEPS = {"max_steps": 4, "learning_rate": 1e-3, "logging_steps": 1}
STEPS |= {"candidates": 1, "validation_count": 0}


@pytest.mark.parametrize("branches", [1, 40])
def test_packed_rows_in_bfloat16_have_the_logprobs_of_single_rows(base, branches):
    random = Random(0)

    def tokens():
        return random.choices(range(300), k=random.randint(1, 200))

    families = [
        Family(tokens(), [Continuation(tokens()) for _ in range(branches)]) for _ in range(3)
    ]
    expected = [
        value
        for family in families
        for branch in family.branches
        for value in plain_logprobs(base, family.prompt, branch.ids)
    ]
    model = load_model(str(base), "float32").cuda()
    with torch.autocast("cuda", torch.bfloat16):
        found, _ = Packing(families, "cuda").logprobs(model, model.config.vocab_size)
    assert found.tolist() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("trace", "qwen"), [("se-cot-tree", False), ("se-cot", True)])
def test_training_has_the_losses_of_a_cpu(base, data, tmp_path, trace, qwen):
    if qwen:  # So large a vocabulary takes TRL's fused head.
        base, tokenizer = tmp_path / "base", AutoTokenizer.from_pretrained(public("qwen2.5/0.5B"))
        random_model("qwen2", tokenizer, tied=True).save_pretrained(base)
        tokenizer.save_pretrained(base)
    options = STEPS | {"model_name_or_path": base, "dataset_name": data(trace)}
    gpu = run("sft", output_dir=tmp_path / "gpu", **options)
    hidden = ["env", "CUDA_VISIBLE_DEVICES="]
    execute([*hidden, *program("sft", output_dir=tmp_path / "cpu", **options)])
    assert document(gpu / "run.json")["training"]["compute_dtype"] == "bfloat16"
    assert losses(gpu) == pytest.approx(losses(tmp_path / "cpu"), rel=0.01)


@pytest.mark.parametrize("lora", [False, True])
def test_fsdp2_over_nccl_has_the_losses_of_a_plain_process(base, data, tmp_path, lora):
    options = STEPS | {"model_name_or_path": base, "dataset_name": data("cot"), "use_peft": lora}
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes", 1]
    launch += ["--config_file", ROOT / "configs/accelerate/fsdp2.yaml"]
    launch += ["--main_process_port", free_port(), "-m", "secot"]
    execute([*launch, *words("sft", output_dir=tmp_path / "fsdp", **options)])
    plain = run("sft", output_dir=tmp_path / "plain", **options)
    assert document(tmp_path / "fsdp/run.json")["training"]["backend"] == "FSDP"
    assert losses(tmp_path / "fsdp") == pytest.approx(losses(plain), rel=0.01)
