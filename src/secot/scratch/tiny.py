"""A tiny model and its tokenizer, made from nothing: a stock Qwen3 that vLLM loads."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import Field

from secot.models.codec import Codec
from secot.settings import Settings
from secot.traces.format import END_THINK, MARKERS, THINK

TINY = "tiny"
"""The value of `model_name_or_path` that asks for such a model."""

_REPLY, _END = "<|reply|>", "<|end|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.content }}"
    f"{{{{ '{_END}' if m.role == 'assistant' else '{_REPLY}' }}}}{{% endfor %}}"
)
_PIECES = r"\s?\p{L}+\n?|\p{N}|\s?[^\s\p{L}\p{N}]+|\s+"
_JOINED = re.compile(r"(\[SEP[124]\])(\n\w+\n)")
_MOST_JOINED = 64
_NOT_IN_THE_CONFIG = {"rope_theta", "merges", "factored", "mimetic", "joined", "look_back"}


class TinyShape(Settings):
    hidden_size: int = Field(default=96, ge=8)
    intermediate_size: int = Field(default=192, ge=8)
    num_hidden_layers: int = Field(default=2, ge=1)
    num_attention_heads: int = Field(default=2, ge=1)
    head_dim: int = Field(default=64, ge=32, multiple_of=16)
    rope_theta: float = Field(default=1e16, gt=1)
    """So large that only a quarter of each head turns; the rest matches content at any distance."""
    max_position_embeddings: int = Field(default=8192, ge=16)
    merges: int = Field(default=500, ge=0)
    """The most tokens to learn from the data, besides bytes and the task's own vocabulary."""
    factored: bool = True
    """Train each of the task's tokens as a sum of parts, such as a cell's x and y."""
    mimetic: bool = True
    """Start with keys equal to queries, so that a token attends to tokens like itself."""
    joined: bool = False
    """Make one token of a marker and the one-word action after it, as in `[SEP1] up`."""
    look_back: bool = False
    """Start half the first layer's heads on the previous token. With `mimetic`, the model then
    soon learns to find a token in its prompt and copy the next one."""


def tiny_codec(texts: Sequence[str], vocabulary: Iterable[str], shape: TinyShape) -> Codec:
    """Byte-level BPE, learned on what is left of `texts` between the fixed tokens."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    pairs = Counter(m[0] for text in texts if shape.joined for m in _JOINED.finditer(text))
    fixed = [*MARKERS, THINK, END_THINK, *vocabulary, *dict(pairs.most_common(_MOST_JOINED))]
    added = [AddedToken(token, normalized=False) for token in fixed]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    finder = Tokenizer(models.BPE())  # With no vocabulary, it finds the fixed tokens alone.
    finder.add_tokens(added)

    def between(text: str) -> list[str]:
        cuts = [0, *(cut for span in finder.encode(text).offsets for cut in span), len(text)]
        return [text[start:end] for start, end in zip(cuts[::2], cuts[1::2], strict=True)]

    trainer = trainers.BpeTrainer(
        vocab_size=256 + shape.merges,
        min_frequency=2,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([piece for text in texts for piece in between(text)], trainer)
    backend.add_special_tokens([_END, _REPLY])
    backend.add_tokens(added)
    return Codec(
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
    )


def token_parts(vocabulary: Mapping[str, Sequence[str]], codec: Codec) -> dict[str, Sequence[str]]:
    """The task's, and those of the joined tokens."""
    parts = dict(vocabulary)
    for match in filter(None, map(_JOINED.fullmatch, sorted(codec.tokenizer.get_added_vocab()))):
        parts |= {match[0]: match.groups(), match[1]: (match[1], "alone")}
    return parts


def tiny_config(shape: TinyShape, codec: Codec) -> Any:
    from transformers import Qwen3Config

    return Qwen3Config(
        **shape.model_dump(exclude=_NOT_IN_THE_CONFIG),
        vocab_size=len(codec.tokenizer),
        num_key_value_heads=shape.num_attention_heads,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        initializer_range=0.05,
        tie_word_embeddings=False,
    )


def tiny_model(shape: TinyShape, codec: Codec) -> Any:
    from transformers import Qwen3ForCausalLM

    model = Qwen3ForCausalLM(tiny_config(shape, codec))
    for layer in model.model.layers if shape.mimetic else ():
        layer.self_attn.k_proj.weight.data.copy_(layer.self_attn.q_proj.weight.data)
    return model
