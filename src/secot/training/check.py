"""`secot check`: what a training run would do and cost. It loads no weights."""

import json
import math
import shutil
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field

from secot.errors import UserError, one_line
from secot.files import Row
from secot.models.codec import PLAIN_TEMPLATE, Codec
from secot.models.records import config_file
from secot.models.tiny import tiny_config
from secot.settings import Settings
from secot.training.corpus import Corpus, Coverage, tokenize
from secot.training.grpo import GrpoSettings, Problems
from secot.training.settings import TrainingSettings
from secot.training.sft import SftSettings, codec_for, refuse_too_long

GIB = 2**30
_UTILISATION = 0.4
_GRPO_ONLY = {"num_generations", "max_completion_length", "beta", "use_vllm"} | (
    GrpoSettings.model_fields.keys() - SftSettings.model_fields.keys()
)


class CheckSettings(Settings):
    """Check the settings of `secot sft` or `secot grpo`, which are all accepted here."""

    model_config = ConfigDict(extra="allow")

    trainer: Literal["sft", "grpo"] | None = None
    """By default, grpo if any of its own settings is given."""
    gpus: int = Field(default=1, ge=1)
    """Processes that the job will have, over all its nodes."""
    sharding: Literal["ddp", "zero2", "zero3", "fsdp2"] = "ddp"
    gpu_gib: float = Field(default=80, gt=0)
    gpu_tflops: float = Field(default=312, gt=0)
    """The card's peak in bfloat16. The default is an A100's."""
    as_json: bool = Field(default=False, alias="json")


def check(check_settings: CheckSettings) -> Row:
    """The findings. A mistake that would end the run is a `UserError`."""
    values = check_settings.model_extra or {}
    trainer = check_settings.trainer or ("grpo" if values.keys() & _GRPO_ONLY else "sft")
    settings = (GrpoSettings if trainer == "grpo" else SftSettings).of(values)
    from secot.training.selection import validation_settings

    validation_settings(settings, {}, Path(), Path())
    settings.check_trainer_options()
    options: Row = {"gradient_accumulation_steps": 1, "max_steps": -1, **settings.trainer_defaults}
    options |= settings.trainer_options()
    per_device = options["per_device_train_batch_size"]
    batch = per_device * options["gradient_accumulation_steps"] * check_settings.gpus
    if isinstance(settings, SftSettings):
        codec, config, tokens, found = _sft_rows(settings)
        examples_per_step = batch
    else:
        assert isinstance(settings, GrpoSettings)
        if batch % options["num_generations"]:
            raise UserError(f"num_generations must divide the {batch} rollouts of a step")
        codec, config, tokens, found = _grpo_rows(settings, options["max_completion_length"])
        examples_per_step = batch // options["num_generations"]
    steps = options["max_steps"]
    if steps < 0:
        steps = math.ceil(options["num_train_epochs"] * math.ceil(len(tokens) / examples_per_step))
    supplied = codec.tokenizer.chat_template == PLAIN_TEMPLATE
    costs = _estimates(settings, check_settings, config, tokens, per_device, steps * batch, options)
    nearest = next(
        p for p in (settings.output_dir, *settings.output_dir.resolve().parents) if p.exists()
    )
    free = shutil.disk_usage(nearest).free / GIB
    if costs["disk_gib"] > free and not (settings.output_dir / "run.json").exists():
        raise UserError(
            f"the run needs about {costs['disk_gib']:g} GiB of disk; {nearest} has {free:.0f}"
        )
    return {
        "json": check_settings.as_json,
        "trainer": trainer,
        "model": f"{settings.model_name_or_path} ({config.model_type})",
        "chat_template": "supplied by secot" if supplied else "the model's own",
        "stop_tokens": codec.tokenizer.convert_ids_to_tokens(list(codec.stop_ids)),
        "examples": len(tokens),
        **found,
        "split_overlap": 0,
        "effective_batch_size": batch,
        "steps": steps,
        "free_disk_gib": round(free),
        "estimates": costs,
    }


def _model_config(settings: TrainingSettings) -> Any:
    from transformers import AutoConfig

    name = settings.model_name_or_path
    config_file(name)
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=settings.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the config of {name}: {one_line(error)}") from None


def _sft_rows(settings: SftSettings) -> tuple[Codec, Any, list[int], Row]:
    corpus = Corpus.open(settings.dataset_name, settings.task)
    codec, _ = codec_for(settings, corpus)
    config = tiny_config(settings.tiny, codec) if settings.from_scratch else _model_config(settings)
    limit = min(settings.max_length, config.max_position_embeddings)
    census = tokenize(corpus, codec, limit)
    refuse_too_long(settings, census, limit)
    for split in corpus.card["splits"].keys() - {"train"}:
        census.coverage.refuse_overlap(list(corpus.problems(split)), split)
    found = {"longest_tokens": census.longest, "limit": limit, "dropped": census.too_long.total()}
    return codec, config, census.tokens, found


def _grpo_rows(settings: GrpoSettings, budget: int) -> tuple[Codec, Any, list[int], Row]:
    problems, config = Problems(settings), _model_config(settings)
    codec = Codec.load(settings.model_name_or_path, settings.trust_remote_code)
    coverage, tokens = Coverage(problems.task), []
    for problem, _ in problems.training():
        coverage.add(problem)
        tokens.append(len(codec.prompt_ids(problems.task.prompt(problem))) + budget)
    coverage.refuse_overlap(problems.validation(), "validation")
    limit = config.max_position_embeddings
    if max(tokens) > limit:
        raise UserError(
            f"a prompt and max_completion_length take {max(tokens):,} of {limit:,} tokens"
        )
    return codec, config, tokens, {"longest_tokens": max(tokens), "limit": limit}


def _estimates(
    settings: TrainingSettings,
    hardware: CheckSettings,
    config: Any,
    tokens: list[int],
    per_device: int,
    examples: int,
    options: Row,
) -> Row:
    """From the shapes alone, for bfloat16 compute, float32 AdamW and gradient checkpointing."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, trust_remote_code=settings.trust_remote_code
        )
    total = sum(p.numel() for p in model.parameters())
    tables = total - sum(p.numel() for name, p in model.named_parameters() if ".layers." in name)
    trained, frozen = total, 0
    if settings.use_peft:
        sides = (
            sum(p.shape) for n, p in model.named_parameters() if p.ndim == 2 and ".layers." in n
        )
        new_rows = settings.lora_embeddings and isinstance(settings, SftSettings)
        trained = settings.lora_r * sum(sides) + tables * new_rows
        frozen = total * (2 if settings.frozen_dtype == "bfloat16" else 4)
    is_grpo = isinstance(settings, GrpoSettings)
    frozen += 4 * total * (is_grpo and options["beta"] > 0 and not settings.use_peft)
    gpus, whole = hardware.gpus, hardware.sharding in ("ddp", "zero2")
    weights = (4 * trained + frozen) / (1 if whole else gpus)
    optimizer = 12 * trained / (1 if hardware.sharding == "ddp" else gpus)
    width, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", 4 * width)
    # Each layer keeps its input; one layer at a time holds its insides and their gradients.
    activations = sum(sorted(tokens)[-per_device:]) * (4 * width * layers + 40 * width + 12 * inner)
    memory = (weights + optimizer + activations) / GIB + 3
    per_example = sum(8 * total * n + 8 * layers * width * n * n for n in tokens) / len(tokens)
    hours = per_example * examples / (hardware.gpu_tflops * 1e12 * _UTILISATION * gpus) / 3600
    disk = 8 * total + trained * (2 * 12 + 4 * settings.candidates)
    disk += 2 * total * settings.candidates * settings.keep_candidates + 4 * sum(tokens)
    return {
        "parameters": total,
        "trained_parameters": trained,
        "gpu_memory_gib": round(memory, 1),
        "fits": memory < hardware.gpu_gib,
        "hours": float(f"{hours:.2g}"),
        "disk_gib": round(disk / GIB, 1),
        "assumes": f"{gpus} x {hardware.gpu_gib:g} GiB under {hardware.sharding}, at "
        f"{_UTILISATION:.0%} of {hardware.gpu_tflops:g} TFLOPS"
        + "; rollouts come on top"
        * is_grpo,
    }


def print_check(found: Row) -> None:
    shown = {key: value for key, value in found.items() if key != "json"}
    if found["json"]:
        print(json.dumps(shown, indent=2))
        return
    estimates = {f"estimated {key}": value for key, value in shown.pop("estimates").items()}
    for key, value in (shown | estimates).items():
        print(
            f"{key.replace('_', ' '):30}{value:,}"
            if type(value) is int
            else f"{key.replace('_', ' '):30}{value}"
        )
