"""The settings of `secot grpo`, and what can be checked of them before a model loads."""

import os
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.engines.settings import vllm_suits
from secot.errors import UserError, one_line, require
from secot.models.checkpoints import context_of
from secot.reach.guidance import Place
from secot.training.settings import TrainingSettings

TRAINER_DEFAULTS = {
    "loss_type": "grpo",
    "beta": 0.04,
    "use_bias_correction_kl": False,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "constant",
    "num_train_epochs": 1,
    "num_generations": 8,
    "per_device_train_batch_size": 8,
    "temperature": 0.8,
    "max_completion_length": 2048,
    "disable_dropout": True,
    "vllm_mode": "colocate",
    "vllm_server_host": "127.0.0.1",
    # A ratio over a whole sequence drifts from 1 with its length, and would mask long traces out.
    "vllm_importance_sampling_mode": "token_truncate",
}
"""Shao et al.'s loss, with POPE's sampling and learning rate."""


class GrpoSettings(TrainingSettings):
    """Train with GRPO. Every setting of TRL's GRPOConfig is also a flag."""

    dataset_name: Path | None = None
    """A folder written by `secot data`. Without it or a plan, problems are drawn."""
    plan: Path | None = None
    """The folder or the plan.jsonl of `secot probe`: the problems, and each one's guidance."""
    count: int | None = Field(default=None, ge=1)
    """Use this many training problems (default: all)."""
    task_options: dict[str, Any] = Field(default={})
    """Changes to the options that the checkpoint or the data set records."""
    guidance: Literal["none", "pope", "curriculum"] = "none"
    """For hard problems: guided and unguided copies, or guidance that shortens stage by stage."""
    guidance_place: Place = "prompt"
    """prompt labels it as a partial solution. reply suits a model that cannot read such a label."""
    only_hard: bool = False
    """Leave out the problems that are already in reach."""
    hard_rollouts: int = Field(default=128, ge=1)
    """Without a plan, a problem is hard if this many unguided rollouts all fail."""
    no_signal_steps: int = Field(default=50, ge=0)
    """Stop if no group's rewards differ in this many first steps; 0 never stops."""
    draft: bool = True
    """Without vLLM, speed rollouts up with the solver's trace. They stay the model's own."""
    vllm_args: dict[str, Any] = Field(default={})
    """More arguments for colocated vLLM."""

    free_on_resume = TrainingSettings.free_on_resume | {
        *(
            "dataset_name",
            "plan",
            "draft",
            "vllm_server_base_url",
            "vllm_server_port",
            "no_signal_steps",
        ),
        *("vllm_server_timeout", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"),
    }
    start_is_candidate = True
    config_class = "trl:GRPOConfig"
    trainer_defaults = TRAINER_DEFAULTS
    fixed: ClassVar[dict[str, str]] = {
        **TrainingSettings.fixed,
        **dict.fromkeys(
            ("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
            "rollouts must come from the very policy that is trained; only temperature may change",
        ),
        "chat_template_kwargs": "prompts must be those of SFT and evaluation",
    }

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.plan and self.dataset_name:
            raise ValueError("a plan holds its own problems, so leave out dataset_name")
        return self

    @property
    def searches_for_hard_problems(self) -> bool:
        return not self.plan and (self.guidance != "none" or self.only_hard)

    def unused(self) -> dict[str, str]:
        unused = super().unused()
        if self.guidance == "none":
            unused["guidance_place"] = "without guidance"
        if not self.searches_for_hard_problems:
            unused["hard_rollouts"] = "with a plan, or without guidance or only_hard"
        return unused

    def trainer_config(self, **defaults: Any) -> Any:
        on_vllm = not self.trainer_value("use_cpu") and vllm_suits()
        config = super().trainer_config(use_vllm=on_vllm, **defaults)
        if config.temperature <= 0:
            raise UserError("temperature must be above 0, or a group's rollouts are all alike")
        return config

    def config(self) -> Any:
        self._engines_stay_on_a_node(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        config = self.trainer_config()
        if config.use_vllm:
            require("vllm", "vllm")
        return config

    def check_trainer_options(
        self, processes: int = 1, sharded: bool = False, per_node: int | None = None
    ) -> None:
        self._engines_stay_on_a_node(min(processes, per_node or processes))
        super().check_trainer_options(processes, sharded, per_node)

    def _engines_stay_on_a_node(self, gpus_per_node: int) -> None:
        """The ranks of a colocated engine talk over loopback, and would wait for ever."""
        if gpus_per_node % (group := self.trainer_value("vllm_tensor_parallel_size") or 1):
            raise UserError(
                f"vllm_tensor_parallel_size {group} must divide a node's {gpus_per_node} GPUs"
            )


def rollout_length(settings: GrpoSettings, longest_prompt: int) -> int:
    """The most tokens in a prompt with its rollout. The model's context caps it."""
    from secot.models.attention import supported_config

    shape = supported_config(settings.model_name_or_path, settings.trust_remote_code)
    context = context_of(shape)
    if longest_prompt >= context:
        raise UserError(f"a prompt has {longest_prompt:,} tokens; the context holds {context:,}")
    needed = min(longest_prompt + settings.trainer_value("max_completion_length"), context)
    if (given := settings.trainer_value("vllm_max_model_length")) and given < needed:
        raise UserError(
            f"vllm_max_model_length is {given:,}, which would cut rollouts short: a prompt and "
            f"max_completion_length take {needed:,}. Leave it out, or lower max_completion_length"
        )
    return needed


def require_rollout_server(settings: GrpoSettings, config: Any) -> None:
    """At once, unless the user says how long a server that is still starting may take."""
    if not (config.use_vllm and config.vllm_mode == "server"):
        return
    import httpx

    default = f"http://{config.vllm_server_host}:{config.vllm_server_port}"
    url = (config.vllm_server_base_url or default).rstrip("/")
    deadline = time.monotonic() + settings.trainer_value("vllm_server_timeout", 0)
    while True:
        try:
            httpx.get(f"{url}/health", timeout=10, trust_env=False).raise_for_status()
            return
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if time.monotonic() >= deadline:
                raise UserError(
                    f"no rollout server answers at {url} ({one_line(error):.80}); start "
                    "`vllm serve` there, or give --vllm_server_timeout to wait for it"
                ) from None
            time.sleep(1)
