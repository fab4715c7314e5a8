"""`secot grpo`: GRPO with the task's checker as the reward, and guidance where nothing succeeds."""

import os
import time
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from secot.data.splits import check_count, side_of, split_problems
from secot.errors import UserError, one_line, require
from secot.files import Row, file_hash, read_rows
from secot.models.engine import vllm_suits
from secot.models.records import model_hash, read_record
from secot.reach.guidance import Place
from secot.reach.plan import PLAN
from secot.runs import staged
from secot.tasks import code_hash, load_task, parse_problem, recorded_task, source_hashes
from secot.traces.format import TraceFormat
from secot.training.corpus import Corpus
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
    vllm_args: dict[str, Any] = Field(default={})
    """More arguments for colocated vLLM."""

    incidental = TrainingSettings.incidental | {
        *("dataset_name", "plan", "vllm_server_base_url", "vllm_server_port", "no_signal_steps"),
        *("vllm_server_timeout", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"),
    }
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
    context = shape.max_position_embeddings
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


class Problems:
    """The task and the problems of one run, from a plan, a data set or the task itself."""

    def __init__(self, settings: GrpoSettings) -> None:
        self.settings = settings
        self.base = read_record(settings.model_name_or_path)
        self.corpus = settings.dataset_name and Corpus.open(settings.dataset_name, settings.task)
        self.plan = (
            settings.plan / PLAN if settings.plan and settings.plan.is_dir() else settings.plan
        )
        known = self.corpus.card if self.corpus else self.base
        if not known and not settings.task:
            raise UserError(
                f"{settings.model_name_or_path} was not trained by secot, so give --task"
            )
        self.name = recorded_task(known.get("task", ""), settings.task, settings.model_name_or_path)
        if self.base.get("task", "").lower() != self.name.lower():
            self.base = {}
        # The model's own prompt wins over the data set's, since it knows no other.
        known = self.base or (known if self.corpus else {})
        self.task = load_task(self.name, known.get("task_options", {}) | settings.task_options)
        self.form = TraceFormat.of(self.base.get("format") or {"trace": "cot"}).resolve(self.task)
        if self.form.in_blocks:
            raise UserError("GRPO trains one reply at a time, so it cannot start from tree mode")
        if self.form.trace == "direct" and settings.guidance != "none":
            raise UserError("a direct model writes no steps, so it can take no guidance")

    def hashes(self) -> dict[str, str]:
        hashes = self.corpus.hashes() if self.corpus else source_hashes(self.task)
        hashes |= code_hash(self.task)
        hashes |= {"plan": file_hash(self.plan)} if self.plan else {}
        return {"model": model_hash(self.settings.model_name_or_path), **hashes}

    def require(self, found: int, per_step: int) -> None:
        if found < per_step:
            kind = "hard problems" if self.settings.only_hard else "problems"
            raise UserError(f"one step needs {per_step} {kind}, and there are only {found}")

    def _split(self, split: str, count: int | None) -> list[Any]:
        if self.corpus:
            return list(self.corpus.problems(split))[:count]
        size = self.task.split_sizes().get(split, 0)
        size = size if count is None else count if split == "train" else min(count, size)
        check_count(self.task, split, size)
        return [p for p, _ in split_problems(self.task, split, self.settings.seed, range(size))]

    def validation(self) -> list[Any]:
        return self._split("validation", self.settings.validation_count)

    def training(self) -> list[tuple[Any, Row | None]]:
        """Each problem, with its row of the plan if there is one."""
        if not self.plan:
            return [(problem, None) for problem in self._split("train", self.settings.count)]
        rows: list[tuple[Any, Row | None]] = []
        for where, row in read_rows(self.plan):
            steps = [row.get("guidance_steps") or 0, *row.get("curriculum", [None])]
            if "in_reach" not in row or any(type(n) is not int or n < 0 for n in steps):
                raise UserError(f"{where}: expected a row of the plan that `secot probe` writes")
            split = str(row.get("split", "train"))
            if split in self.task.split_sizes() and side_of(split) != "train":
                raise UserError(f"{where}: this problem is from the {split} split; probe train")
            rows.append((parse_problem(self.task, row.get("problem"), where), row))
        return rows[: self.settings.count]


def train_grpo(settings: GrpoSettings) -> Path:
    """Train, and return the folder of the exported checkpoint."""
    folder, settings = settings.output_dir, staged(settings, "grpo", "output_dir")
    problems = Problems(settings)
    from secot.training import grpo_start, grpo_trainer
    from secot.training.job import Method, run_job

    method = Method(
        "grpo",
        problems.hashes,
        prepare=lambda config: grpo_start.prepare(problems, config),
        build=lambda config: grpo_trainer.build(problems, config),
        preflight=lambda config: require_rollout_server(settings, config),
    )
    return run_job(method, settings, folder)
