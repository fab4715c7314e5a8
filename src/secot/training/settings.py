"""The settings that SFT and GRPO share. Any other key is the trainer's, by Hugging Face's name."""

import dataclasses
import pkgutil
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from secot.errors import UserError, one_line
from secot.files import Row
from secot.runs import RunSettings
from secot.settings import unknown_key


class TrainingSettings(RunSettings):
    model_config = ConfigDict(extra="allow")

    model_name_or_path: str
    """A folder or a Hub model. For SFT, `tiny` builds a small one from nothing."""
    output_dir: Path
    """It becomes the checkpoint."""
    task: str | None = None
    """By default, the task that the data set or the checkpoint records."""
    name: str | None = None
    """What reports call this method."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    use_peft: bool = False
    """Train LoRA adapters. The export has them merged in."""
    lora_r: int = Field(default=16, ge=1)
    lora_alpha: int = Field(default=32, ge=1)
    lora_dropout: float = Field(default=0, ge=0, lt=1)
    lora_target_modules: list[str] = Field(default=["all-linear"])
    lora_embeddings: bool = True
    """With LoRA, also train the embeddings and the output head if any of their rows are new."""
    frozen_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the weights that LoRA leaves frozen. Trained weights are always float32."""
    candidates: int = Field(default=4, ge=1, le=100)
    """Evenly spaced snapshots. The one with the best validation success is exported."""
    keep_candidates: bool = False
    """Also keep each snapshot as a checkpoint, in steps/."""
    validation_count: int = Field(default=200, ge=0)
    """Validation problems for that choice; 0 exports the last step."""
    validation: dict[str, Any] = Field(default={})
    """Settings of `secot eval` for that choice, as in --validation.max_new_tokens 2048."""
    export_dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto: bfloat16 if training computed in it, else float32."""
    save_minutes: float = Field(default=10, gt=0)
    """Save a checkpoint to resume from this often, as well as every save_steps."""
    roll_call_seconds: float = Field(default=120, gt=0)
    """How long to wait for every rank to start."""
    trust_remote_code: bool = False
    """Run the Python code that comes with a model."""

    incidental = frozenset(
        {
            *("model_name_or_path", "save_minutes", "roll_call_seconds", "save_steps"),
            *("logging_steps", "report_to", "disable_tqdm", "dataloader_num_workers"),
            *("gradient_checkpointing", "activation_offloading", "ddp_timeout"),
        }
    )
    config_class: ClassVar[str]
    trainer_defaults: ClassVar[Row]
    fixed: ClassVar[dict[str, str]] = {
        **dict.fromkeys(
            ("eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model"),
            "the checkpoint is chosen by validation success; see candidates",
        ),
        **dict.fromkeys(
            ("resume_from_checkpoint", "save_only_model", "save_total_limit", "ignore_data_skip"),
            "the same command always resumes from the last whole checkpoint",
        ),
        **dict.fromkeys(
            ("model_init_kwargs", "attn_implementation", "dtype", "torch_dtype"),
            "weights are trained in float32 with secot's attention; see bf16 and frozen_dtype",
        ),
        "push_to_hub": "nothing is uploaded; push the finished folder yourself",
        "remove_unused_columns": "secot builds the batches",
        "average_tokens_across_devices": "every token always has the same weight",
        "warmup_ratio": "give the fraction as warmup_steps",
    }
    """Trainer settings that secot decides, each with the reason."""

    @model_validator(mode="after")
    def _nothing_fixed(self) -> Self:
        for key in (self.model_extra or {}).keys() & self.fixed.keys():
            raise ValueError(f"{key} cannot be set: {self.fixed[key]}")
        return self

    def trainer_options(self) -> Row:
        """The trainer's own settings, checked against its config class."""
        fields = dataclasses.fields(pkgutil.resolve_name(self.config_class))
        kinds: Row = {field.name: field.type for field in fields if field.init}
        options: Row = {}
        for key, value in (self.model_extra or {}).items():
            if key not in kinds:
                raise UserError(unknown_key(key, [*kinds, *type(self).model_fields]))
            try:
                # YAML reads 2e-5 as text, and `no` as false.
                value = "no" if value is False and key.endswith("_strategy") else value
                plain = kinds[key] in (int, float, bool, int | None, float | None, bool | None)
                options[key] = TypeAdapter(kinds[key]).validate_python(value) if plain else value
            except ValidationError as error:
                raise UserError(f"{key}: {error.errors()[0]['msg']}, not {value!r:.80}") from None
            if plain and key != "max_steps" and key != "seed" and (options[key] or 0) < 0:
                raise UserError(f"{key} must not be negative")
        for key in ("per_device_train_batch_size", "gradient_accumulation_steps", "max_steps"):
            if options.get(key) == 0:
                raise UserError(f"{key} must be at least 1")
        return options

    def trainer_config(self, **defaults: Any) -> Any:
        import torch

        on_gpu = torch.cuda.is_available()
        options = {
            "bf16": on_gpu and torch.cuda.is_bf16_supported(),
            "gradient_checkpointing": on_gpu,
            "use_cpu": not on_gpu,
            "dataloader_pin_memory": False,
            "ddp_find_unused_parameters": False,
            "report_to": "none",
            "logging_steps": 10,
            "save_steps": 10**9,
            **self.trainer_defaults,
            **defaults,
            **self.trainer_options(),
        }
        try:
            return pkgutil.resolve_name(self.config_class)(
                output_dir=str(self.work / "checkpoints"),
                seed=self.seed,
                remove_unused_columns=False,
                trust_remote_code=self.trust_remote_code,
                **options,
            )
        except (ValueError, TypeError) as error:
            raise UserError(f"trainer settings: {one_line(error)}") from None

    def check_trainer_options(self) -> None:
        """On any machine: the settings may be for a GPU node, and this may be a login node."""
        here: Row = {"bf16": False, "fp16": False, "tf32": None, "use_cpu": True, "deepspeed": None}
        # How a generation batch divides into groups depends on the number of processes.
        if group := self.trainer_value("num_generations"):
            here |= {"generation_batch_size": group, "steps_per_generation": None}
            here |= {"per_device_train_batch_size": 1}
        self.model_copy(update=here).trainer_config()

    def trainer_value(self, key: str, default: Any = None) -> Any:
        return (self.trainer_defaults | self.trainer_options()).get(key, default)

    @property
    def work(self) -> Path:
        """What is needed only until the run is complete."""
        return self.output_dir / "work"
