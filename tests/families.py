"""Tiny random models of many architectures, and what stock transformers computes with them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

WINDOW = 6
"""Shorter than every row in the tests."""

_SMALL = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_layers", "n_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "moe_intermediate_size"), 32),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "dropout"), 0.0),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 1024),
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_d_state": 4,
    "mamba_chunk_size": 16,
    "num_key_value_heads": 1,
    "initializer_range": 0.3,
    "router_aux_loss_coef": 0.5,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_EYE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}

FAMILIES = {
    **{name: {} for name in ("gemma", "glm", "glm4", "gpt_neox", "llama", "olmo", "olmo2", "phi")},
    **{name: {} for name in ("phi3", "qwen2", "qwen3", "smollm3", "starcoder2")},
    "mistral": {"sliding_window": None},
    # Scaled and capped logits.
    "granite": {"logits_scaling": 8.0},
    "cohere": {"logit_scale": 0.25},
    "cohere2": {"logit_scale": 0.25, **_MIXED},
    "gemma2": {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, **_MIXED},
    # Sliding windows.
    "mistral-window": {"sliding_window": WINDOW},
    "qwen2-window": {"use_sliding_window": True, **_MIXED},
    **dict.fromkeys(("gemma3_text", "ministral", "olmo3"), _MIXED),
    "gemma3": {"vision_config": _EYE | {"num_attention_heads": 2}, "mm_tokens_per_image": 4},
    "gemma4_text": {"vocab_size_per_layer_input": 8200, "hidden_size_per_layer_input": 4, **_MIXED},
    # Experts.
    **{name: {} for name in ("mixtral", "olmoe", "qwen2_moe", "qwen3_moe")},
    "granitemoe": {"logits_scaling": 4.0},
    "gpt_oss": _MIXED,
    # Hybrid and recurrent layers.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    **dict.fromkeys(("qwen3_next", "qwen3_5_text"), _LINEAR),
    "granitemoehybrid": {"logits_scaling": 4.0, "layer_types": ["mamba", "attention"]},
    "falcon_h1": {"lm_head_multiplier": 0.25, "mamba_d_ssm": 64},
    **{name: {} for name in ("mamba", "rwkv")},
    "jamba": {"num_experts": 1, "attn_layer_period": 2, "attn_layer_offset": 1},
    # TRL's head does not know this one's cap.
    "recurrent_gemma": {
        "logits_soft_cap": 0.5,
        "block_types": ["recurrent", "attention"],
        "lru_width": 32,
        "attention_window_size": WINDOW,
    },
    # Positions that are learned, that have no limit, or that depend on the length.
    "gpt2": {},
    "bloom": {},
    "phi3-longrope": {"original_max_position_embeddings": 20, "rope_parameters": _LONG_ROPE},
}


def config_of(family, vocabulary, **more):
    model_type, options = family.partition("-")[0], FAMILIES.get(family, {}) | more
    if model_type == "gemma3":
        text = config_of("gemma3_text", vocabulary).to_dict()
        return AutoConfig.for_model(model_type, text_config=text, **options)
    known = AutoConfig.for_model(model_type).to_dict()
    small = {key: value for key, value in _SMALL.items() if key in known}
    return AutoConfig.for_model(model_type, **small | {"vocab_size": vocabulary} | options)


def save_model(family, folder, vocabulary=330, **more):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config_of(family, vocabulary, **more)).save_pretrained(folder)
    return str(folder)


def stock_model(folder):
    """With attention spelt out, since sdpa leaves out Gemma 2's cap."""
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )


def stock_logprobs(model, prompt, continuation, temperature=1):
    """Of one sequence alone."""
    ids = torch.tensor([[*prompt, *continuation[:-1]]])
    logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 :]
    return (logits / temperature).log_softmax(-1)[range(len(continuation)), list(continuation)]


def stock_greedy(model, prompt, count):
    model.generation_config = GenerationConfig()
    ids = torch.tensor([prompt])
    found = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
    return tuple(found[0, len(prompt) :].tolist())
