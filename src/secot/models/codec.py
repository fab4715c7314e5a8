"""The one road from text to tokens. SFT, rollouts, evaluation and the probe all take it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from secot.errors import UserError, one_line
from secot.files import read_json
from secot.models.chat import PLAIN_TEMPLATE, Chat
from secot.models.checkpoints import START_EXTRAS, adapter_base, config_file, model_file
from secot.records.checkpoint import Checkpoint
from secot.tasks.base import Message
from secot.traces.format import MARKERS

Ids = tuple[int, ...]

__all__ = ["PLAIN_TEMPLATE", "Codec", "Ids"]


class Codec:
    def __init__(
        self,
        tokenizer: Any,
        other_stops: Sequence[int] = (),
        terminator: int | None = None,
        whole_traces: bool = False,
    ) -> None:
        """A model that secot trained keeps the terminator and the replies that it learned."""
        if tokenizer.eos_token is None:
            raise UserError(f"the tokenizer of {tokenizer.name_or_path} has no end-of-text token")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"{tokenizer.name_or_path} needs a tokenizer.json")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.tokenizer, self.chat = tokenizer, Chat(tokenizer, whole_traces)
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        endings = self._endings() if terminator is None else [terminator]
        self.terminator = next(iter(endings), tokenizer.eos_token_id)
        """The token that the template puts after a reply, and that training teaches."""
        self.stop_ids = (*dict.fromkeys([*endings, tokenizer.eos_token_id, *other_stops]),)
        self.encode_short = lru_cache(maxsize=200_000)(self.encode)
        """For pieces that recur, such as tree-mode blocks."""

    @classmethod
    def load(cls, model: str, trust_remote_code: bool = False) -> Self:
        """An adapter has its base model's tokenizer, unless it was saved with one."""
        config_file(model)
        from transformers import AutoTokenizer

        whole = adapter_base(model) or model
        source = model if model_file(model, "tokenizer_config.json") else whole
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load the tokenizer of {model}: {one_line(error)}") from None
        path = model_file(whole, "generation_config.json")
        stops = read_json(path).get("eos_token_id") if path else None
        stops = [stops] if isinstance(stops, int) else stops or []
        if source != whole:
            return cls(tokenizer, stops)
        record = model_file(whole, Checkpoint.file_name)
        if not record and not Path(whole, START_EXTRAS).is_file():
            return cls(tokenizer, stops)
        fine_tuned = bool(record and Checkpoint.read(record.parent).origin.format)
        return cls(tokenizer, stops, next(iter(stops), None), fine_tuned)

    def with_markers(self) -> Self:
        """The codec for SFT: each marker is one token, and a prompt ends where a trace begins.

        The markers are not special tokens, so no decoder strips them.
        """
        from tokenizers import AddedToken

        self.tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
        self.tokenizer.chat_template = self.chat.template_for_whole_traces()
        return type(self)(self.tokenizer, self.stop_ids, self.terminator, whole_traces=True)

    def _endings(self) -> list[int]:
        """The token that ends the last reply of a chat, and the one that ends earlier replies.

        GLM has only the second: the start of the user's next turn. A token that also ends a
        thought is neither, since the model would be stopped before it answers.
        """
        in_thoughts = self.encode(self.chat.after_a_thought())
        added = {
            number: token
            for number, token in self.tokenizer.added_tokens_decoder.items()
            if token.content.strip() and number not in in_thoughts
        }
        last, earlier = map(self.encode, self.chat.after_a_reply())
        return [
            *[i for i in last if i in added][:1],
            *[i for i in earlier if i in added and added[i].special][:1],
        ]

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
        return self.chat.prompt(messages)

    def prompt_ids(self, messages: Sequence[Message]) -> Ids:
        return self.encode(self.prompt_text(messages))

    def completion_ids(self, text: str) -> Ids:
        return (*self.encode(self.chat.reply(text)), self.terminator)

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
