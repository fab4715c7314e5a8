"""The settings that SFT and GRPO share. Any other key is the trainer's, by Hugging Face's name."""

import dataclasses
import pkgutil
import re
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from secot.errors import UserError, one_line
from secot.files import Row
from secot.models.devices import has_gpu
from secot.models.start import Start
from secot.records.runs import RunSettings
from secot.settings import unknown_key
from secot.training.batches import Batches, cut_rollouts, cut_rows
from secot.training.ranks import world_size

_ENGINE_KEYS = {"engine", "vllm_args", "shards", "shard_launcher", "shard_start_seconds", "chunk"}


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
    examples_per_step: int | None = Field(default=None, ge=1)
    """Rows for SFT, or problems for GRPO, on any number of GPUs. Accumulation follows from it."""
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

    free_on_resume = frozenset(
        {
            *("model_name_or_path", "save_minutes", "roll_call_seconds", "save_steps"),
            *("logging_steps", "report_to", "disable_tqdm", "dataloader_num_workers"),
            *("gradient_checkpointing", "activation_offloading", "ddp_timeout"),
        }
    )
    start_is_candidate: ClassVar[bool] = False
    """Whether the starting weights answer the validation problems too, and can be the export."""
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
        "parallelism_config": "models are sharded by FSDP2 or ZeRO over all ranks",
        "push_to_hub": "nothing is uploaded; push the finished folder yourself",
        "remove_unused_columns": "secot builds the batches",
        "average_tokens_across_devices": "every token always has the same weight",
        "warmup_ratio": "give the fraction as warmup_steps",
    }
    """Trainer settings that secot decides, each with the reason."""

    @classmethod
    def help_epilog(cls) -> str:
        name = cls.config_class.removeprefix("trl:")
        return (
            f"Every setting of TRL's {name} is also a flag, such as --learning_rate. "
            f"To list them: python -m pydoc trl.{name}"
        )

    @model_validator(mode="after")
    def _nothing_fixed(self) -> Self:
        for key in (self.model_extra or {}).keys() & self.fixed.keys():
            raise ValueError(f"{key} cannot be set: {self.fixed[key]}")
        return self

    def stored(self) -> Row:
        return super().stored() | self._trainer_values()

    def _trainer_values(self) -> Row:
        """As given, but that YAML reads 2e-5 as text and 2.0e-5 as a number."""
        given = self.model_dump(mode="json", include=set(self.model_extra or {}))
        return {key: float(v) if _is_number_text(v) else v for key, v in given.items()}

    def deciding_values(self, with_defaults: bool = True) -> Row:
        values = super().deciding_values(with_defaults)
        values |= {key: value for key, value in self._trainer_values().items() if key in values}
        if with_defaults:
            kept = self.trainer_defaults.keys() - self.free_on_resume
            values = {key: self.trainer_defaults[key] for key in kept} | values
        # If validation's engine fails, another can finish the run that is already trained.
        chosen = values.pop("validation", {})
        chosen = {key: value for key, value in chosen.items() if key not in _ENGINE_KEYS}
        return values | ({"validation": chosen} if chosen or with_defaults else {})

    def recipe(self) -> Row:
        """What runs that differ only in their seed have in common."""
        values, own = self.deciding_values(), {"seed", "data_seed", "name", "run_name"}
        numbers = {k: float(v) for k, v in values.items() if type(v) is int}
        return {key: value for key, value in (values | numbers).items() if key not in own}

    def unused(self) -> dict[str, str]:
        lora = [key for key in type(self).model_fields if key.startswith("lora_")]
        without_lora = dict.fromkeys([*lora, "frozen_dtype"], "without use_peft")
        return super().unused() | ({} if self.use_peft else without_lora)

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

    def batches(self, processes: int) -> Batches:
        per_device = self.trainer_value("per_device_train_batch_size")
        accumulation = self.trainer_value("gradient_accumulation_steps")
        if self.examples_per_step is None or accumulation:
            accumulation = accumulation or 1
            return Batches(per_device, accumulation, per_device * accumulation * processes)
        if group := self.trainer_value("num_generations"):
            return cut_rollouts(self.examples_per_step, group, per_device, processes)
        return cut_rows(self.examples_per_step, per_device, processes)

    def examples_in_a_step(self, processes: int) -> float:
        """A GRPO step can hold part of a problem's rollouts, when steps share a generation."""
        rows, group = self.batches(processes).rows, self.trainer_value("num_generations", 1)
        return rows / group if rows % group else rows // group

    def batch_notice(self, processes: int) -> str | None:
        actual = self.examples_in_a_step(processes)
        if self.examples_per_step in (None, actual):
            return None
        return (
            f"gradient_accumulation_steps is given, so a step has {actual:g} examples "
            f"and not the {self.examples_per_step} of examples_per_step"
        )

    def config(self) -> Any:
        """TRL's config, for this process."""
        return self.trainer_config()

    def trainer_config(self, **defaults: Any) -> Any:
        import torch

        on_gpu = not self.trainer_value("use_cpu") and has_gpu()
        batches = self.batches(world_size())
        options = {
            "bf16": on_gpu and torch.cuda.is_bf16_supported(),
            "gradient_checkpointing": on_gpu,
            "use_cpu": not on_gpu,
            "dataloader_pin_memory": False,
            "ddp_find_unused_parameters": False,
            "report_to": "none",
            "logging_steps": 10,
            "save_steps": 10**9,
            "ddp_timeout": 3600,
            **self.trainer_defaults,
            **defaults,
            **self.trainer_options(),
            "per_device_train_batch_size": batches.per_device,
            "gradient_accumulation_steps": batches.accumulation,
        }
        try:
            config = pkgutil.resolve_name(self.config_class)(
                output_dir=str(self.work / "checkpoints"),
                seed=self.seed,
                remove_unused_columns=False,
                trust_remote_code=self.trust_remote_code,
                **options,
            )
            _require_packages(config)
        except (ValueError, TypeError, ImportError, RuntimeError) as error:
            raise UserError(f"trainer settings: {one_line(error)}") from None
        return config

    def check_trainer_options(
        self, processes: int = 1, sharded: bool = False, per_node: int | None = None
    ) -> None:
        """On any machine: the settings may be for a GPU node, and this may be a login node."""
        batches = self.batches(processes)
        here: Row = {"bf16": False, "fp16": False, "tf32": None, "use_cpu": True, "deepspeed": None}
        # One process stands for all, since how rollouts divide into groups depends on their number.
        here["per_device_train_batch_size"] = batches.per_device * processes
        here["gradient_accumulation_steps"] = batches.accumulation
        self.model_copy(update=here).trainer_config()

    def exported_dtype(self, bf16: bool) -> str:
        default = "bfloat16" if bf16 else "float32"
        return default if self.export_dtype == "auto" else self.export_dtype

    @property
    def keeps_frozen_narrow(self) -> bool:
        return self.use_peft and self.frozen_dtype == "bfloat16"

    def trainer_value(self, key: str, default: Any = None) -> Any:
        return (self.trainer_defaults | self.trainer_options()).get(key, default)

    @property
    def work(self) -> Path:
        """What is needed only until the run is complete."""
        return self.output_dir / "work"

    @property
    def start(self) -> Start:
        return Start(self.model_name_or_path, self.trust_remote_code)

    @property
    def start_folder(self) -> Path:
        return self.work / "start"


def _is_number_text(value: object) -> bool:
    return isinstance(value, str) and bool(
        re.fullmatch(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+", value)
    )


def _require_packages(config: Any) -> None:
    """The trainer would miss these only once the model is prepared, and with a traceback."""
    from transformers import Trainer
    from transformers.integrations import (
        get_available_reporting_integrations,
        get_reporting_integration_callbacks,
    )
    from transformers.utils import is_liger_kernel_available

    if config.report_to:
        get_reporting_integration_callbacks(config.report_to)
        if absent := set(config.report_to) - set(get_available_reporting_integrations()):
            raise UserError(f"report_to: {min(absent)} is not installed")
    if config.use_liger_kernel and not is_liger_kernel_available():
        raise UserError("use_liger_kernel: liger-kernel is not installed")
    if not config.optim_target_modules:  # Such an optimizer cannot be looked up without the model.
        Trainer.get_optimizer_cls_and_kwargs(config)
