"""The model that training starts from: a pretrained one, made ready once for every rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from secot.files import Row, read_json, write_json
from secot.models.checkpoints import START_EXTRAS, adapter_base, config_file, model_hash
from secot.models.codec import Codec
from secot.tasks.base import Task

if TYPE_CHECKING:
    from secot.models.packing import Family


@dataclass(frozen=True)
class Start:
    name: str
    trust_remote_code: bool = False

    @property
    def has_weights(self) -> bool:
        return True

    def require(self) -> None:
        """Refuse a model that is not there. It reads no weights, and imports little."""
        config_file(self.name)

    def fingerprint(self) -> str:
        return model_hash(self.name)

    def codec(self, task: Task[Any], texts: Iterable[Sequence[str]]) -> tuple[Codec, int]:
        """The tokenizer for SFT on rows of these texts, and how many tokens the model knows."""
        codec = Codec.load(self.name, self.trust_remote_code)
        known = len(codec.tokenizer)
        return codec.with_markers(), known

    def config(self, codec: Codec) -> Any:
        from secot.models.attention import supported_config

        return supported_config(self.name, self.trust_remote_code)

    def save(self, folder: Path, task: Task[Any], codec: Codec, known_tokens: int | None) -> None:
        """Rows of the embeddings are repaired, unless `known_tokens` is None."""
        from secot.models.attention import load_model, whole_models
        from secot.models.embeddings import repair_rows

        # In bfloat16, much of a small adapter would be rounded away as it is merged.
        dtype = "float32" if adapter_base(self.name) else "auto"
        with whole_models():
            model = load_model(self.name, dtype, self.trust_remote_code)
        new_rows = [] if known_tokens is None else repair_rows(model, codec, known_tokens)
        write_start(folder, model, codec, {"new_rows": new_rows})

    def load(self, folder: Path, dtype: str) -> tuple[Any, bool]:
        """The model that `save` wrote, and whether any rows of its embeddings are new."""
        from secot.models.attention import load_model

        model = load_model(str(folder), dtype, self.trust_remote_code)
        model.config.pad_token_id = model.generation_config.pad_token_id
        return model, bool(read_json(folder / START_EXTRAS)["new_rows"])

    # What a subclass may change about training. A pretrained model needs none of it.

    def augmentations(self) -> list[str]:
        """How `training_row` departs from what the model meets in a test, a sentence each."""
        return []

    def row_order(self, lengths: Sequence[int]) -> list[int]:
        return list(range(len(lengths)))

    def training_row(self, row: "Family", seed: int, codec: Codec, context: int) -> "Family":
        return row

    def optimizer(self, model: Any, arguments: Any) -> Any:
        """None leaves the choice to the trainer."""
        return None

    def refuse_sharding(self) -> None:
        """Raise if FSDP or ZeRO could not train this model."""

    def unwrap(self, model: Any) -> None:
        """Undo whatever `load` did that an ordinary checkpoint cannot hold."""


def write_start(folder: Path, model: Any, codec: Codec, extras: Row) -> None:
    """The checkpoint that every rank, the reference model and colocated vLLM all begin from."""
    from transformers import GenerationConfig
    from transformers.utils import logging

    model.config.eos_token_id = codec.terminator
    model.config.pad_token_id = None  # Or the embedding would freeze that token's row.
    # A base model's own sampling defaults, and its length cap, do not carry over.
    model.generation_config = GenerationConfig(
        eos_token_id=list(codec.stop_ids), pad_token_id=codec.tokenizer.pad_token_id
    )
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    codec.tokenizer.save_pretrained(folder)
    write_json(folder / START_EXTRAS, extras)
