"""`secot check`: what a training run would do and cost. It loads no weights.

It tokenizes the data as training would, and rehearses a step on the heaviest example.
"""

import heapq
import importlib.util
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from secot.errors import UserError, printable
from secot.evaluation.room import solver_trace
from secot.files import Row, free_disk
from secot.models.checkpoints import context_of
from secot.models.codec import PLAIN_TEMPLATE, Codec
from secot.planning.shape import GIB, Shape
from secot.planning.speed import SHARE_OF_PEAK, Card
from secot.settings import Settings
from secot.training.batches import nearest_examples
from secot.training.corpus import Corpus, Coverage, Encoded
from secot.training.costs import HEADROOM, Hardware, Lengths, Sharding, Workload, rollout_sample
from secot.training.grpo_problems import Problems
from secot.training.grpo_settings import GrpoSettings, rollout_length
from secot.training.selection import validation_settings
from secot.training.settings import TrainingSettings
from secot.training.sft_settings import SftSettings
from secot.training.sft_start import tokenize_within_limit

if TYPE_CHECKING:
    from secot.training.footprint import Footprint

_GRPO_ONLY = {"num_generations", "max_completion_length", "beta", "use_vllm"} | (
    GrpoSettings.model_fields.keys() - SftSettings.model_fields.keys()
)
_SAMPLE = 200


class CheckSettings(Settings):
    """Check the settings of `secot sft` or `secot grpo`, which are all accepted here."""

    model_config = ConfigDict(extra="allow")

    trainer: Literal["sft", "grpo"] | None = None
    """By default, grpo if any of its own settings is given."""
    gpus: int = Field(default=1, ge=1, le=4096)
    """Processes that the job will have, over all its nodes."""
    gpus_per_node: int = Field(default=8, ge=1)
    sharding: Sharding = "ddp"
    """As in the name of the accelerate config that the job will use."""
    gpu_gib: float = Field(default=80, gt=0)
    gpu_tflops: float = Field(default=312, gt=0)
    """The card's peak in bfloat16. The default is an A100's."""
    as_json: bool = Field(default=False, alias="json")


class _Data(NamedTuple):
    """What reading a run's model and examples found."""

    codec: Codec
    config: Any
    examples: int
    lengths: Lengths
    heaviest: Encoded
    new_rows: bool
    facts: Row


def check(check_settings: CheckSettings) -> Row:
    """The findings. `problems` lists what this hardware lacks; a mistake is a `UserError`."""
    values = check_settings.model_extra or {}
    trainer = check_settings.trainer or ("grpo" if values.keys() & _GRPO_ONLY else "sft")
    settings = (GrpoSettings if trainer == "grpo" else SftSettings).of(values)
    settings.refuse_unused()
    card = Card(check_settings.gpu_gib, check_settings.gpu_tflops)
    gpus = check_settings.gpus
    hardware = Hardware(gpus, check_settings.gpus_per_node, check_settings.sharding, card)
    validation_settings(settings, {}, Path(), Path(), Path())
    settings.trainer_options()
    settings, problems = _on_these_gpus(settings, gpus)
    settings.check_trainer_options(gpus, hardware.sharding != "ddp", hardware.gpus_per_node)
    data = _grpo_data(settings, gpus) if isinstance(settings, GrpoSettings) else _sft_data(settings)
    shape = Shape.of(data.config, settings.trust_remote_code)
    workload = Workload(settings, hardware, shape, data.examples, data.lengths, data.new_rows)
    footprint = _footprint(workload, data)
    estimates = _estimates(workload, footprint.parts())
    place, free = _free_disk(settings.output_dir)
    memory_advice = _memory_advice(footprint, estimates["gpu_memory_gib"])
    problems += [] if estimates["fits"] else memory_advice
    problems += [*_vllm_problems(footprint), *_disk_problems(workload, place, free)]
    supplied = data.codec.tokenizer.chat_template == PLAIN_TEMPLATE
    return {
        "json": check_settings.as_json,
        "trainer": trainer,
        "model": f"{settings.model_name_or_path} ({data.config.model_type})",
        "chat_template": "supplied by secot" if supplied else "the model's own",
        "stop_tokens": data.codec.tokenizer.convert_ids_to_tokens(list(data.codec.stop_ids)),
        "examples": data.examples,
        **data.facts,
        "split_overlap": 0,
        "examples_per_step": settings.examples_in_a_step(gpus),
        "effective_batch_size": workload.batches.rows,
        "per_device_train_batch_size": workload.batches.per_device,
        "gradient_accumulation_steps": workload.batches.accumulation,
        "steps": workload.steps,
        **footprint.facts(),
        "free_disk_gib": round(free / GIB),
        "estimates": estimates,
        "notes": [*(memory_advice if estimates["fits"] else []), *_notes(settings, gpus)],
        "problems": problems,
    }


def _on_these_gpus(settings: TrainingSettings, gpus: int) -> tuple[Any, list[str]]:
    """Where the GPUs cannot share a step, the table is for the nearest step that they can."""
    try:
        settings.batches(gpus)
    except UserError as error:
        assert settings.examples_per_step
        group = settings.trainer_value("num_generations")
        nearest = nearest_examples(settings.examples_per_step, group, gpus)
        return settings.model_copy(update={"examples_per_step": nearest}), [str(error)]
    return settings, []


def _sft_data(settings: SftSettings) -> _Data:
    corpus = Corpus.open(settings.dataset_name, settings.task)
    codec, known_tokens = settings.start.codec(corpus.task, corpus.texts())
    config = settings.start.config(codec)
    counts, limit = tokenize_within_limit(settings, corpus, codec)
    for split in corpus.card.splits.keys() - {"train"}:
        counts.coverage.refuse_overlap(list(corpus.problems(split)), split)
    assert counts.heaviest
    prompt = counts.prompt_tokens / len(counts.tokens)
    sample = counts.tokens[:: math.ceil(len(counts.tokens) / _SAMPLE)]
    replies = [max(1, n - prompt) for n in sample]
    lengths = Lengths(prompt, replies, corpus.trace_format.tree_mode, len(counts.opening))
    facts = {"longest_tokens": counts.longest, "limit": limit, "dropped": counts.too_long.total()}
    new_rows = len(codec.tokenizer) > known_tokens
    return _Data(codec, config, len(counts.tokens), lengths, counts.heaviest, new_rows, facts)


def _grpo_data(settings: GrpoSettings, gpus: int) -> _Data:
    from secot.models.attention import supported_config

    problems, name = Problems(settings), settings.model_name_or_path
    config = supported_config(name, settings.trust_remote_code)
    codec, task = Codec.load(name, settings.trust_remote_code), problems.task
    training = [problem for problem, _ in problems.training()]
    problems.require(len(training), math.ceil(settings.examples_in_a_step(gpus)))
    coverage = Coverage(task)
    for problem in training:
        coverage.add(problem)
    coverage.refuse_overlap(problems.validation(), "validation")
    posed = [task.prompt(problem) for problem in training]
    wordiest = heapq.nlargest(_SAMPLE, posed, key=lambda messages: len(str(messages)))
    prompts = [len(codec.prompt_ids(messages)) for messages in [*posed[:_SAMPLE], *wordiest]]
    longest = rollout_length(settings, max(prompts))
    budget = settings.trainer_value("max_completion_length")
    traces = [solver_trace(task, problem, problems.trace_format) for problem in training[:_SAMPLE]]
    solver = [len(ids) + 1 for ids in codec.encode_all(traces)]
    lengths = Lengths(fmean(prompts[:_SAMPLE]), rollout_sample(solver, budget, problems.knows_task))
    heaviest = Encoded([0] * max(prompts), [([0] * (longest - max(prompts)), 0)])
    facts = {"longest_tokens": longest, "limit": context_of(config)}
    return _Data(codec, config, len(training), lengths, heaviest, False, facts)


def _footprint(workload: Workload, data: _Data) -> "Footprint":
    from secot.models.packing import Continuation, Family
    from secot.training.footprint import Footprint

    branches = [Continuation(*branch) for branch in data.heaviest.branches]
    return Footprint(workload, data.config, Family(data.heaviest.prompt, branches))


def _estimates(workload: Workload, parts: dict[str, float]) -> Row:
    hardware, memory = workload.hardware, _gib(sum(parts.values()))
    hours = sum(workload.seconds.values()) / 3600
    return {
        "parameters": workload.shape.parameters,
        "trained_parameters": workload.trained,
        "gpu_memory_gib": memory,
        "gpu_memory_parts_gib": {name: _gib(size) for name, size in parts.items()},
        "fits": memory <= hardware.card.gib,
        "host_memory_gib": _gib(workload.host_bytes),
        "disk_gib": _gib(workload.disk_bytes),
        "kept_disk_gib": _gib(workload.kept_bytes),
        "hours": float(f"{hours:.2g}"),
        "gpu_hours": float(f"{hours * hardware.gpus:.2g}"),
        "assumes": f"{hardware.gpus} x {hardware.card.gib:g} GiB under {hardware.sharding}, at "
        f"{SHARE_OF_PEAK:.0%} of {hardware.card.tflops:g} TFLOPS",
        "method": "the rehearsed parts are counted in a real step on fake tensors; the other "
        "parts, host memory, disk and time are formulas",
    }


def _gib(size: float) -> float:
    return round(size / GIB, 1)


def _memory_advice(footprint: "Footprint", needed_gib: float) -> list[str]:
    card = footprint.workload.hardware.card
    if needed_gib <= (1 - HEADROOM) * card.gib:
        return []
    finding = f"a GPU needs about {needed_gib:g} of its {card.gib:g} GiB"
    if needed_gib <= card.gib:
        finding += f", which leaves under {HEADROOM:.0%} for fragmentation"
    if not (remedy := footprint.remedy()):
        return [f"{finding}; even LoRA does not fit, so it takes more --gpus, or shorter examples"]
    flags = (f"--{key} {str(value).lower()}" for key, value in remedy.items())
    finding += "; with LoRA, which changes the experiment," if "use_peft" in remedy else ";"
    return [f"{finding} it fits with {' '.join(flags)}"]


def _vllm_problems(footprint: "Footprint") -> Iterator[str]:
    if footprint.colocates and footprint.vllm_share < (least := footprint.least_vllm_share):
        share = math.ceil(100 * least) / 100
        more = f"--vllm_gpu_memory_utilization {share:g}, or " if share < 0.9 else ""
        yield (
            f"vLLM's share of {footprint.vllm_share:g} cannot hold its weights and one rollout; "
            f"it needs {more}a larger --vllm_tensor_parallel_size"
        )


def _free_disk(folder: Path) -> tuple[Path, int]:
    """What an unfinished run already holds there counts as free, since it is part of its need."""
    nearest, free = free_disk(folder)
    files = folder.rglob("*") if (folder / "run.json").exists() else ()
    held = sum(path.stat().st_size for path in files if path.is_file())
    return nearest, free + held


def _disk_problems(workload: Workload, place: Path, free: int) -> Iterator[str]:
    if workload.disk_bytes <= free:
        return
    advice = "choose another --output_dir"
    for flags, change in (
        ("--candidates 1", {"candidates": 1}),
        ("--candidates 1 --use_peft true", {"candidates": 1, "use_peft": True}),
    ):
        lighter = replace(workload, settings=workload.settings.model_copy(update=change))
        if lighter.disk_bytes <= free:
            advice += f", or use {flags}, which needs {_gib(lighter.disk_bytes):g}"
            break
    yield (
        f"the run needs about {_gib(workload.disk_bytes):g} GiB of disk, and {place} has "
        f"{free / GIB:.0f}; {advice}"
    )


def _notes(settings: TrainingSettings, gpus: int) -> Iterator[str]:
    if notice := settings.batch_notice(gpus):
        yield notice
    if settings.trainer_value("use_vllm") and not importlib.util.find_spec("vllm"):
        yield "vLLM is not installed here, and the run needs it"
    if "adamw_torch" not in settings.trainer_value("optim", "adamw_torch"):
        yield "the memory is rehearsed with torch's AdamW, whatever optim says"


def print_check(found: Row) -> None:
    """The whole table, and only then the problems, as an error."""
    shown = {key: value for key, value in found.items() if key != "json"}
    if found["json"]:
        print(json.dumps(shown, indent=2))
    else:
        for label, value in _lines(shown):
            text = f"{value:,}" if type(value) is int else printable(str(value))
            print(f"{label.replace('_', ' '):30}{text}")
    if found["problems"]:
        raise UserError(". Also, ".join(found["problems"]))


def _lines(found: Row) -> Iterator[tuple[str, Any]]:
    for key, value in found.items():
        if key not in ("estimates", "notes", "problems"):
            yield key, value
    for key, value in found["estimates"].items():
        if isinstance(value, dict):
            yield from ((f"  {part}", size) for part, size in value.items())
        else:
            yield key if key in ("assumes", "method") else f"estimated {key}", value
    yield from (("note", note) for note in found["notes"])
