"""The settings of `secot sft`."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.errors import UserError
from secot.models.start import Start
from secot.scratch.hook import ScratchSettings
from secot.training.batches import Batches
from secot.training.ranks import world_size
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
_SAMPLING = "train_sampling_strategy"
_PER_DEVICE = "per_device_train_batch_size"
_NEED_THE_STOCK_FORWARD = (
    *("fp16", "use_cpu", "deepspeed", "fsdp", "torch_compile", "torch_compile_backend"),
    *("torch_compile_mode", "use_liger_kernel", "activation_offloading"),
    "gradient_checkpointing_kwargs",
)


class SftSettings(ScratchSettings, TrainingSettings):
    """Fine-tune on traces. Every setting of TRL's SFTConfig is also a flag."""

    dataset_name: Path
    """A folder written by `secot data`."""
    max_length: int = Field(default=8192, ge=2)
    """Tokens in a prompt with its completion or, in tree mode, with one block."""
    too_long: Literal["refuse", "drop"] = "refuse"
    """Nothing is ever truncated. Dropped rows are counted by size in secot.json."""
    max_blocks: int | None = Field(default=None, ge=3)
    """In tree mode, train on this many blocks of a row: the root, the goal's, and random ones."""
    tokens_per_pass: int | None = Field(default=None, ge=1)
    """In one process, the most tokens in a forward pass."""
    plan_passes: bool = False
    """On one GPU, fill the card with each pass, and use secot's own forward. Experimental."""
    compile_blocks: bool | None = None
    """With `plan_passes`, compile the blocks. By default, if the run is long enough to gain."""

    free_on_resume = TrainingSettings.free_on_resume | {
        *("dataset_name", "tokens_per_pass", "plan_passes", "compile_blocks")
    }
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
    def start(self) -> Start:
        return self.aided(super().start)

    @model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.use_peft and not self.start.has_weights:
            raise ValueError("use_peft needs a trained model, and `tiny` starts from nothing")
        return self

    @model_validator(mode="after")
    def _sampling_agrees(self) -> Self:
        if self.examples_per_step and (self.model_extra or {}).get(_SAMPLING) == "group_by_length":
            raise ValueError(f"examples_per_step balances tokens itself; leave {_SAMPLING} out")
        return self

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if not self.plan_passes:
            unused["compile_blocks"] = "without plan_passes"
        return unused

    def batches(self, processes: int) -> Batches:
        """A process that cuts a step into passes itself takes it whole, unless told otherwise."""
        rows, given = self.examples_per_step, (self.model_extra or {}).keys()
        cuts_itself = processes == 1 and (self.plan_passes or self.tokens_per_pass)
        if cuts_itself and rows and not given & {_PER_DEVICE, "gradient_accumulation_steps"}:
            return Batches(rows, 1, rows)
        return super().batches(processes)

    @property
    def allows_lean_passes(self) -> bool:
        options = self.trainer_options()
        needs_stock = options.get("bf16") is False or any(map(options.get, _NEED_THE_STOCK_FORWARD))
        return self.plan_passes and not needs_stock

    def check_trainer_options(
        self, processes: int = 1, sharded: bool = False, per_node: int | None = None
    ) -> None:
        self._refuse_uneven_passes(processes)
        if sharded:
            self.start.refuse_sharding()
        super().check_trainer_options(processes, sharded, per_node)

    def _refuse_uneven_passes(self, processes: int) -> None:
        for name in ("tokens_per_pass", "plan_passes"):
            if processes > 1 and getattr(self, name):
                raise UserError(f"{name} is for one process; with several, set {_PER_DEVICE}")

    def config(self) -> Any:
        self._refuse_uneven_passes(world_size())
        return self.trainer_config(
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},
            logging_nan_inf_filter=False,  # It would wait for the GPU in every step.
        )
