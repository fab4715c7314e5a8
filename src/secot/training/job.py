"""The course of a training job, the same for SFT and GRPO.

1. Rank 0 claims the folder, and `work/` is prepared.
2. All ranks train, from the last whole checkpoint if there is one.
3. All ranks export and validate the snapshots, and the best becomes the folder's model.

Each phase leaves a file in `work/` when it is done, and the same command goes on from there.
"""

import ctypes
import gc
import json
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import set_seed

from secot.errors import Interrupted, UserError
from secot.files import Row, read_json, write_json
from secot.models.provenance import TRAINING_LOG
from secot.records.checkpoint import Checkpoint, Course
from secot.records.folders import remove
from secot.records.runs import Run, open_run
from secot.stopping import stop_if_requested
from secot.training import ranks
from secot.training.log import TrainingLog
from secot.training.saving import Saving, last_whole_checkpoint
from secot.training.selection import PREPARED, TRAINED, select, validation_settings
from secot.training.settings import TrainingSettings
from secot.training.sharding import prepare_accelerate

_LARGE_MODEL = 20_000_000


class Method(NamedTuple):
    """What differs between SFT and GRPO.

    `prepare` and `build` get the settings with the run's own folder, and TRL's config.
    """

    command: str
    hash_inputs: Callable[[], dict[str, str]]
    prepare: Callable[[Any, Any], Checkpoint]
    """Every rank calls it. It fills `work/`, and returns the checkpoint's record."""
    build: Callable[[Any, Any], Any]
    preflight: Callable[[Any], None] = lambda _: None
    """Refuse what training would lack, before time is spent on preparing it."""


def run_job(method: Method, settings: TrainingSettings) -> Path:
    folder = settings.output_dir
    if ranks.world_size() == 1 and torch.cuda.device_count() > 1:
        raise UserError("several GPUs are visible: use accelerate launch, or CUDA_VISIBLE_DEVICES")
    validation_settings(settings, {}, Path(), Path(), Path())
    with ranks.joined(settings.roll_call_seconds), ExitStack() as stack:
        config = settings.config()
        if ranks.world_size() > 1 and not dist.is_initialized():
            raise UserError("several processes were launched, but accelerate did not join them")
        prepare_accelerate()
        runs: list[Run] = []  # Only rank 0 holds the folder.

        def claim() -> str:
            inputs = method.hash_inputs() | {"number of processes": str(ranks.world_size())}
            runs.append(stack.enter_context(open_run(folder, method.command, settings, inputs)))
            return str(runs[0].folder)

        def look_at_progress() -> str:
            stage = "complete" if runs[0].finished else _stage(settings.work)
            if stage in ("new", "prepared"):
                method.preflight(config)
                runs[0].note(trainer=_resolved(config))
                settings.work.mkdir(exist_ok=True)
            return stage

        # A run that replaces another works in a folder of its own.
        settings = settings.model_copy(update={"output_dir": Path(ranks.on_first_rank(claim))})
        config.output_dir = str(settings.work / "checkpoints")
        stage = ranks.on_first_rank(look_at_progress)
        if stage in ("new", "prepared"):
            _prepare_and_train(method, settings, config, prepared=stage == "prepared")
        if ranks.world_size() > 1 and dist.is_initialized():
            dist.destroy_process_group()
        if stage != "complete":
            select(settings)
        if runs and stage != "complete":
            runs[0].note(training=Course.of(read_json(settings.work / TRAINED)))
            runs[0].temporary.append(settings.work)
            print(f"the checkpoint is in {folder}")
    return folder


def _resolved(config: Any) -> Row:
    """TRL's config as JSON values, with any token masked."""
    return dict(json.loads(json.dumps(config.to_dict(), default=str)))


def _stage(work: Path) -> str:
    if (work / TRAINED).exists():
        return "trained"
    return "prepared" if (work / PREPARED).exists() else "new"


def _prepare_and_train(
    method: Method, settings: TrainingSettings, config: Any, prepared: bool
) -> None:
    work = settings.work
    try:
        if not prepared:
            set_seed(settings.seed)
            record = method.prepare(settings, config)
            ranks.on_first_rank(lambda: write_json(work / PREPARED, record.dump()))
        facts = _train(settings, config, method.build)
    except UserError:
        progress = [*work.glob("*/checkpoint-*"), *work.glob("search*")]
        if ranks.rank() == 0 and not progress:
            # Nothing would be lost, so new settings may follow.
            remove(work, settings.output_dir / TRAINING_LOG)
        raise
    # Validation needs the trainer's memory. The first collection only unhooks vLLM's model.
    gc.collect()
    gc.collect()
    torch.cuda.empty_cache()

    def finish() -> None:
        write_json(work / TRAINED, facts)
        remove(Path(config.output_dir))
        stop_if_requested("the trained weights")

    ranks.on_first_rank(finish)


def _train(settings: TrainingSettings, config: Any, build: Callable[[Any, Any], Any]) -> Row:
    set_seed(settings.seed)
    trainer = build(settings, config)
    ranks.wait()  # A slow disk may hold a rank back for longer than a collective would wait.
    on_gpu = config.device.type == "cuda"
    if not on_gpu and trainer.model.num_parameters() > _LARGE_MODEL:
        keep_freed_memory()
    if ranks.rank() == 0 and (notice := settings.batch_notice(ranks.world_size())):
        print(notice, file=sys.stderr)
    checkpoint = last_whole_checkpoint(Path(config.output_dir))
    saving = Saving(trainer, settings, checkpoint)
    log = TrainingLog(trainer, settings.output_dir / TRAINING_LOG, checkpoint)
    trainer.add_callback(log)
    trainer.add_callback(saving)
    with saving.open_bars:
        result = trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    if saving.interrupted:
        raise Interrupted(f"saved at step {result.global_step}; the same command resumes")
    parameters = list(trainer.model.parameters())
    course = Course(
        steps=result.global_step,
        examples_per_step=settings.examples_in_a_step(ranks.world_size()),
        resumed_from=checkpoint.name if checkpoint else None,
        seconds=saving.seconds,
        seconds_in_last_attempt=round(result.metrics["train_runtime"], 1),
        backend=trainer.accelerator.distributed_type.value,
        parameters=sum(getattr(p, "ds_numel", p.numel()) for p in parameters),
        parameters_on_rank_0=sum(map(_elements_here, parameters)),
        compute_dtype="bfloat16" if config.bf16 else "float32",
        peak_gpu_gib=round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
    )
    facts = course.dump() | {"log": log.rows()}
    ranks.wait()
    trainer.release()
    return facts


def _elements_here(parameter: Any) -> int:
    if hasattr(parameter, "ds_tensor"):
        return parameter.ds_tensor.numel()
    return (parameter.to_local() if hasattr(parameter, "to_local") else parameter).numel()


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, which then takes 40% of a CPU's step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)
