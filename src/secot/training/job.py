"""The course of a training job, the same for SFT and GRPO.

Rank 0 claims the folder and prepares `work/`. All ranks train, from the last whole checkpoint if
there is one. Rank 0 then exports the snapshot with the best validation success.
"""

import gc
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import set_seed

from secot.errors import Interrupted, UserError
from secot.files import Row, read_json, write_json
from secot.runs import Run, open_run, remove
from secot.training import ranks
from secot.training.saving import Saving, last_whole_checkpoint
from secot.training.selection import select, validation_settings
from secot.training.settings import TrainingSettings
from secot.training.weights import whole_models


def run_job(
    command: str,
    settings: TrainingSettings,
    make_config: Callable[[], Any],
    hash_inputs: Callable[[], dict[str, str]],
    prepare: Callable[[Any], Row],
    make_trainer: Callable[[Any], Any],
) -> Path:
    """`prepare` fills `work/` and returns the checkpoint's record."""
    if ranks.world_size() == 1 and torch.cuda.device_count() > 1:
        raise UserError("several GPUs are visible: use accelerate launch, or CUDA_VISIBLE_DEVICES")
    validation_settings(settings, {}, Path(), Path())
    store = ranks.roll_call(settings.roll_call_seconds)
    config = make_config()
    record_path, trained_path = settings.work / "record.json", settings.work / "trained.json"
    with ExitStack() as stack:
        runs: list[Run] = []

        def begin() -> str:
            inputs = hash_inputs() | {"number of processes": str(ranks.world_size())}
            runs.append(
                stack.enter_context(open_run(settings.output_dir, command, settings, inputs))
            )
            if runs[0].finished:
                return "complete"
            if not record_path.exists():
                set_seed(settings.seed)
                settings.work.mkdir(exist_ok=True)
                try:
                    with whole_models():
                        write_json(record_path, prepare(config))
                except UserError:
                    remove(settings.work)
                    raise
            return "trained" if trained_path.exists() else "prepared"

        stage = ranks.on_first_rank(begin)
        del store
        if stage == "prepared":
            try:
                facts = _train(settings, config, make_trainer)
            except UserError:
                if runs and not any(settings.work.glob("*/checkpoint-*")):
                    remove(settings.work)  # Nothing was learned, so new settings may follow.
                raise
            if runs:
                write_json(trained_path, facts)
        if dist.is_initialized() and ranks.world_size() > 1:
            dist.barrier()
            dist.destroy_process_group()
        if runs and stage != "complete":
            _select_apart(settings)
            runs[0].note(training={k: v for k, v in read_json(trained_path).items() if k != "log"})
            runs[0].scratch.append(settings.work)
            print(f"the checkpoint is in {settings.output_dir}")
    return settings.output_dir


def _train(settings: TrainingSettings, config: Any, make_trainer: Callable[[Any], Any]) -> Row:
    set_seed(settings.seed)
    trainer = make_trainer(config)
    saving = Saving(trainer, settings)
    trainer.add_callback(saving)
    checkpoint = last_whole_checkpoint(Path(config.output_dir))
    result = trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    if saving.interrupted:
        raise Interrupted(f"saved at step {result.global_step}; the same command resumes")
    parameters = list(trainer.model.parameters())
    here = sum((p.to_local() if hasattr(p, "to_local") else p).numel() for p in parameters)
    on_gpu = config.device.type == "cuda"
    facts = {
        "steps": result.global_step,
        "resumed_from": checkpoint and checkpoint.name,
        "seconds_in_last_attempt": round(result.metrics["train_runtime"], 1),
        "backend": trainer.accelerator.distributed_type.value,
        "parameters": sum(getattr(p, "ds_numel", p.numel()) for p in parameters),
        "parameters_on_rank_0": sum(
            p.ds_tensor.numel() for p in parameters if hasattr(p, "ds_tensor")
        )
        or here,
        "compute_dtype": "bfloat16" if config.bf16 else "float32",
        "peak_gpu_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None,
        "log": trainer.state.log_history,
    }
    trainer.accelerator.free_memory()
    return facts


def _select_apart(settings: TrainingSettings) -> None:
    """After sharded or GPU training, export and validation get a clean process of their own."""
    if ranks.world_size() == 1 and not torch.cuda.is_available():
        select(settings.output_dir)
        return
    gc.collect()
    torch.cuda.empty_cache()
    launcher = re.compile(
        r"ACCELERATE_|FSDP_|TORCHELASTIC_|MASTER_|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)"
    )
    environment = {key: value for key, value in os.environ.items() if not launcher.match(key)}
    command = [sys.executable, "-m", select.__module__, str(settings.output_dir)]
    if status := subprocess.run(command, env=environment, check=False).returncode:
        raise UserError(f"the export failed with status {status}; the same command retries it")
