"""Every kind of packing, and the loss and gradient that stock transformers gives its rows."""

from random import Random

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from secot.models.attention import ATTENTION
from secot.models.packing import Continuation, Family, Packing, common_opening

KINDS = {
    "rows": {"branches": 1, "opening": 0},
    "rows with an opening": {"branches": 1, "opening": 23},
    "trees": {"branches": 5, "opening": 0},
    "trees with an opening": {"branches": 5, "opening": 23},
    "equal prompts": {"branches": 3, "opening": 23, "own": 0},
    "single tokens": {"branches": 4, "opening": 0, "own": 4, "reply": 1},
    "gaps": {"branches": 1, "opening": 23, "gaps": [(11, 40), (30, 5)]},
}


def families_of(kind, scale=1, seed=0):
    random, shape = Random(seed), {"own": 20 * scale, "reply": 20 * scale, "gaps": ()} | KINDS[kind]

    def tokens(most):
        return random.choices(range(300), k=random.randint(min(1, most), most))

    def branch():
        ids = tokens(shape["reply"])
        return Continuation(ids, given=random.randrange(min(3, len(ids))))

    opening = random.choices(range(300), k=shape["opening"])
    prompts = [opening + tokens(shape["own"]) for _ in range(3)]
    return [Family(p, [branch() for _ in range(shape["branches"])], shape["gaps"]) for p in prompts]


def packed(families, device="cpu", like_gpu=False):
    return Packing(families, device, like_gpu, opening=common_opening(families))


def twins(model_type="qwen2", device="cpu", **shape):
    """A stock model, and one with the same weights and our attention."""
    sizes = {"vocab_size": 333, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"initializer_range": 0.1, "sliding_window": None}
    models = []
    for attention in ("sdpa", ATTENTION):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **sizes | shape)
        models.append(AutoModelForCausalLM.from_config(config, attn_implementation=attention))
    return [model.to(device) for model in models]


def stock_loss(model, families):
    """One branch at a time, in float32."""
    total = 0
    for prompt, branches, gaps in families:
        for ids, given in branches:
            row = torch.tensor([*prompt, *ids], device=model.device)
            positions = torch.arange(len(row), device=model.device)
            for place, gap in gaps:
                positions[place:] += gap
            mask = torch.ones_like(row)[None]
            logits = model(row[None], attention_mask=mask, position_ids=positions[None]).logits[0]
            first = len(prompt) + given
            total += torch.nn.functional.cross_entropy(
                logits[first - 1 : -1], row[first:], reduction="sum"
            )
    return total


def assert_same_gradient(stock, expected, ours, found, tolerance):
    """Each tensor by its own norm, so that a small one cannot hide behind a large one."""
    assert abs(found.item() / expected.item() - 1) < tolerance / 10
    for model, loss in ((stock, expected), (ours, found)):
        model.zero_grad()
        (loss / 7).backward()
    for (name, theirs), mine in zip(stock.named_parameters(), ours.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() < tolerance * theirs.grad.norm(), name
