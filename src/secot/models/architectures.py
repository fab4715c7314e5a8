"""Which short cuts an architecture may take. Whatever is not listed here takes none.

There are two. Packed rows (`packing.py`) replace the model's attention, and TRL's fused head
replaces the way from hidden states to logits. Either would be silently wrong for a model that does
something of its own there, such as a sliding window, a recurrent layer or a cap on the logits.

The choice reads the config alone. So every rank chooses alike, and `check` needs no weights.
`tests/test_models.py` compares every listed type with stock transformers.
"""

from typing import Any

PACKED = frozenset(
    {
        *("cohere", "gemma", "glm", "glm4", "gpt_neox", "granite", "llama", "mistral", "olmo"),
        *("olmo2", "phi", "phi3", "qwen2", "qwen3", "smollm3", "starcoder2"),
    }
)
"""Tokens meet only in plain attention, and positions come only from `position_ids`."""

FUSED_HEAD = PACKED | {
    *("cohere2", "gemma2", "gemma3", "gemma3_text", "gpt2", "ministral", "olmo3"),
    *("falcon_h1", "gpt_oss", "granitemoe", "granitemoehybrid", "lfm2", "mixtral", "olmoe"),
    *("qwen2_moe", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
}
"""TRL's head knows how these scale and cap their logits."""

_CHANGES_ATTENTION = (
    *("sliding_window", "attn_logit_softcapping", "attention_dropout"),
    "use_bidirectional_attention",
)


def brings_own_code(config: Any) -> bool:
    return "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})


def is_among(config: Any, types: frozenset[str]) -> bool:
    """A model that brings its own code may do anything, whatever it calls itself."""
    return config.model_type in types and not brings_own_code(config)


def packs(config: Any) -> bool:
    """Whether packed rows give this model's own log-probabilities, at every length."""
    if not is_among(config, PACKED) or not getattr(config, "is_causal", True):
        return False
    if any(getattr(config, key, None) for key in _CHANGES_ATTENTION):
        return False
    # LongRoPE picks its frequencies by the longest sequence in a pass.
    long_rope = config.rope_parameters.get("rope_type") == "longrope"
    return not long_rope and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}


def logit_scale(config: Any) -> float:
    """What a packed model multiplies the output of its head by."""
    if config.model_type == "granite":
        return 1 / config.logits_scaling
    return config.logit_scale if config.model_type == "cohere" else 1


def is_causal(config: Any) -> bool:
    """transformers also loads BERT and a few others as causal, though they see what follows."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    if config.is_encoder_decoder or config.model_type in ("cpmant", "xlnet"):
        return False
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return False
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or brings_own_code(config)


def decodes_in_batches(config: Any) -> bool:
    """RWKV's cached step mixes up the rows of a batch, and nobody has tried a model's own code."""
    return config.model_type != "rwkv" and not brings_own_code(config)


def has_router(config: Any) -> bool:
    """Some families with experts also have members without."""
    text = config.get_text_config()
    counts = (getattr(text, key, None) for key in ("num_experts", "num_local_experts"))
    return hasattr(text, "output_router_logits") and not any(count in (0, 1) for count in counts)


def cache_entries(config: Any) -> int:
    """Numbers in one token's keys and values, as if every layer had full attention."""
    text = config.get_text_config()
    layers = text.per_layer_config if text.is_heterogeneous else [text] * text.num_hidden_layers
    return sum(map(_layer_entries, layers))


def _layer_entries(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", None) or 1
    size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return 2 * size * (getattr(layer, "num_key_value_heads", None) or heads)
