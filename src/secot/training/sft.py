"""`secot sft`: supervised fine-tuning with TRL's trainer, with loss on the completion only."""

from itertools import islice
from pathlib import Path
from typing import IO, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.errors import UserError
from secot.files import Row
from secot.models.codec import Codec
from secot.models.records import config_file, model_hash
from secot.models.tiny import TINY, TinyShape, tiny_codec, tiny_config
from secot.runs import staged
from secot.training.corpus import Census, Corpus, tokenize
from secot.training.settings import TrainingSettings

TRAINER_DEFAULTS = {
    "learning_rate": 2e-5,
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.03,
    "weight_decay": 0,
}
"""The paper's recipe."""
_TOKENIZER_SAMPLE = 1000
_SAMPLING = "train_sampling_strategy"


class SftSettings(TrainingSettings):
    """Fine-tune on traces. Every setting of TRL's SFTConfig is also a flag."""

    dataset_name: Path
    """A folder written by `secot data`."""
    max_length: int = Field(default=8192, ge=2)
    """Tokens in a prompt with its completion or, in tree mode, with one block."""
    too_long: Literal["refuse", "drop"] = "refuse"
    """Nothing is ever truncated. Dropped rows are counted by size in secot.json."""
    tiny: TinyShape = TinyShape()
    """The shape of the model `tiny`, as in --tiny.num_hidden_layers 3."""
    muon_learning_rate: float | None = Field(default=None, gt=0)
    """Train the layers' matrices with Muon at this rate, and the rest with AdamW."""

    curriculum: float = Field(default=0, ge=0, le=1)
    """With sequential sampling, this share of the rows comes first and from short to long."""
    position_gaps: int = Field(default=0, ge=0)
    """Training rows skip up to this many positions, so that short rows meet long distances."""
    max_blocks: int | None = Field(default=None, ge=3)
    """In tree mode, train on this many blocks of a row: the root, the goal's, and random ones."""

    incidental = TrainingSettings.incidental | {"dataset_name"}
    config_class = "trl:SFTConfig"
    trainer_defaults = TRAINER_DEFAULTS
    fixed: ClassVar[dict[str, str]] = {
        **TrainingSettings.fixed,
        **dict.fromkeys(
            ("packing", "padding_free", "pad_to_multiple_of", "packing_strategy"),
            "each batch is always one row without padding",
        ),
        **dict.fromkeys(
            ("completion_only_loss", "assistant_only_loss", "loss_type", "label_smoothing_factor"),
            "the loss is always the completion's log-likelihood",
        ),
        **dict.fromkeys(
            ("chat_template_path", "eos_token", "dataset_kwargs", "truncation_mode"),
            "secot tokenizes the rows itself, with the model's own template",
        ),
    }

    @property
    def from_scratch(self) -> bool:
        return self.model_name_or_path == TINY

    @model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.from_scratch and self.use_peft:
            raise ValueError("use_peft needs a trained model, and `tiny` starts from nothing")
        return self

    @model_validator(mode="after")
    def _sampling_agrees(self) -> Self:
        if self.examples_per_step and (self.model_extra or {}).get(_SAMPLING) == "group_by_length":
            raise ValueError(f"examples_per_step balances tokens itself; leave {_SAMPLING} out")
        return self

    def check_trainer_options(
        self, processes: int = 1, sharded: bool = False, per_node: int | None = None
    ) -> None:
        if self.muon_learning_rate and sharded:
            raise UserError("muon_learning_rate needs whole matrices; use DDP or one process")
        super().check_trainer_options(processes, sharded, per_node)

    def config(self) -> Any:
        return self.trainer_config(max_length=None, dataset_kwargs={"skip_prepare_dataset": True})


def codec_for(settings: SftSettings, corpus: Corpus) -> tuple[Codec, int]:
    """The tokenizer that training will use, and how many of its tokens the model knows."""
    if not settings.from_scratch:
        codec = Codec.load(settings.model_name_or_path, settings.trust_remote_code)
        known = len(codec.tokenizer)
        return codec.with_markers(), known
    texts = [
        text
        for example in islice(corpus.examples(), _TOKENIZER_SAMPLE)
        for text in (*(message["content"] for message in example.prompt), example.completion)
    ]
    return tiny_codec(texts, corpus.task.vocabulary(), settings.tiny), 0


def model_shape(settings: SftSettings, codec: Codec) -> Any:
    """The config of the model that training starts from."""
    if settings.from_scratch:
        return tiny_config(settings.tiny, codec)
    from secot.models.attention import supported_config

    return supported_config(settings.model_name_or_path, settings.trust_remote_code)


def tokenize_within_limit(
    settings: SftSettings, corpus: Corpus, codec: Codec, file: IO[bytes] | None = None
) -> tuple[Census, int]:
    """Also the most tokens that a row may have."""
    if settings.max_blocks and not corpus.form.in_blocks:
        raise UserError(f"max_blocks is for tree mode, and the data set is {corpus.form.trace}")
    limit = min(settings.max_length, model_shape(settings, codec).max_position_embeddings)
    census = tokenize(corpus, codec, limit, file, settings.max_blocks)
    _refuse_too_long(settings, census, limit)
    return census, limit


def _refuse_too_long(settings: SftSettings, census: Census, limit: int) -> None:
    if census.too_long and (settings.too_long == "refuse" or not census.tokens):
        cause = "max_length" if limit == settings.max_length else "the model's context"
        raise UserError(
            f"{census.first_too_long}, over {cause} of {limit:,}; {census.too_long.total():,} "
            f"rows are too long, up to {census.longest:,}. Raise the limit, or set too_long: drop"
        )


def train_sft(settings: SftSettings) -> Path:
    """Train, and return the folder of the exported checkpoint."""
    folder, settings = settings.output_dir, staged(settings, "sft", "output_dir")
    corpus = Corpus.open(settings.dataset_name, settings.task)
    if not settings.from_scratch:
        config_file(settings.model_name_or_path)
    from secot.training import ranks, sft_trainer
    from secot.training.job import Method, run_job

    def hash_inputs() -> Row:
        base = TINY if settings.from_scratch else model_hash(settings.model_name_or_path)
        return {"model": base, **corpus.hashes()}

    method = Method(
        "sft",
        hash_inputs,
        prepare=lambda _: ranks.on_first_rank(lambda: sft_trainer.prepare(settings, corpus)),
        build=lambda config: sft_trainer.build(settings, config),
    )
    return run_job(method, settings, folder)
