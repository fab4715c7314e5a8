"""Folders that stand in for published models: their real shapes and a tokenizer, but no weights.

Each lies at its Hub name, so a shipped recipe finds it when the test runs from their parent.
"""

from transformers import AutoConfig, AutoTokenizer

# family, vocabulary, width, inner width, layers, heads, key heads, context, tied
SHAPES = {
    "meta-llama/Meta-Llama-3-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 8192, False),
    "meta-llama/Meta-Llama-3-8B-Instruct": ("llama", 128256, 4096, 14336, 32, 32, 8, 8192, False),
    "meta-llama/Llama-3.1-70B-Instruct": ("llama", 128256, 8192, 28672, 80, 64, 8, 131072, False),
    "Qwen/Qwen2.5-0.5B": ("qwen2", 151936, 896, 4864, 24, 14, 2, 32768, True),
    "Qwen/Qwen2.5-1.5B": ("qwen2", 151936, 1536, 8960, 28, 12, 2, 131072, True),
    "Qwen/Qwen2.5-3B": ("qwen2", 151936, 2048, 11008, 36, 16, 2, 32768, True),
    "Qwen/Qwen2.5-7B": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 131072, False),
    "HuggingFaceTB/SmolLM2-135M": ("llama", 49152, 576, 1536, 30, 9, 3, 8192, True),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3, 8192, True),
}
_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings"),
)


def stand_ins(folder, tokenizer_folder, context=None):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    for name, (family, *sizes) in SHAPES.items():
        config = AutoConfig.for_model(
            family, dtype="bfloat16", **dict(zip(_KEYS, sizes, strict=True))
        )
        config.max_position_embeddings = context or config.max_position_embeddings
        config.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder
