"""The one road from text to tokens. SFT, rollouts, evaluation and the probe all take it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

from secot.errors import UserError, one_line
from secot.files import read_json
from secot.models.checkpoints import config_file, model_file
from secot.tasks.base import Message
from secot.traces.format import MARKERS

Ids = tuple[int, ...]

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
"""For base models. It needs no token that pre-training left untouched."""


class Codec:
    def __init__(self, tokenizer: Any, other_stops: Sequence[int] = ()) -> None:
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end-of-text token")
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self.terminator = self._find_terminator()
        """The token that the template puts after a reply, and that training teaches."""
        self.stop_ids = (*dict.fromkeys([self.terminator, tokenizer.eos_token_id, *other_stops]),)
        self.encode_short = lru_cache(maxsize=200_000)(self.encode)
        """For pieces that recur, such as tree-mode blocks."""

    @classmethod
    def load(cls, model: str, trust_remote_code: bool = False) -> Self:
        config_file(model)
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load the tokenizer of {model}: {one_line(error)}") from None
        path = model_file(model, "generation_config.json")
        stops = read_json(path).get("eos_token_id") if path else None
        return cls(tokenizer, [stops] if isinstance(stops, int) else stops or [])

    def with_markers(self) -> Self:
        """Make each marker one token. They are not special tokens, so no decoder strips them."""
        from tokenizers import AddedToken

        self.tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
        return type(self)(self.tokenizer, self.stop_ids)

    def _find_terminator(self) -> int:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "@@"}]
        after = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition("@@")[2]
        added = self.tokenizer.added_tokens_decoder
        return next((i for i in self.encode(after) if i in added), self.tokenizer.eos_token_id)

    def encode(self, text: str) -> Ids:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [tuple(encoding.ids) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        """The text without its stop token. Nothing else is stripped."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self._backend.decode(list(ids), skip_special_tokens=False)

    def prompt_text(self, messages: Sequence[Message]) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=True
        )

    def prompt_ids(self, messages: Sequence[Message]) -> Ids:
        return self.encode(self.prompt_text(messages))

    def completion_ids(self, text: str) -> Ids:
        return (*self.encode(text), self.terminator)

    @property
    def joins_line_breaks(self) -> bool:
        """Whether a line break can be the start of a word's token, as in a tiny model's."""
        return any(word[:1] == "\n" and word[1:2].isalnum() for word in self._spellings)

    @cached_property
    def _spellings(self) -> list[str]:
        every = [[i] for i in range(len(self.tokenizer))]
        return self._backend.decode_batch(every, skip_special_tokens=False)

    def ids_containing(self, *texts: str) -> Ids:
        return tuple(i for i, word in enumerate(self._spellings) if any(t in word for t in texts))
