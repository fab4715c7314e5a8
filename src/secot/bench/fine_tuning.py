"""The models that the benchmarks run on, unless the user brings a checkpoint.

A pretrained model is fine-tuned on small Gridworld problems for a few minutes. It then writes the
format, and solves some worlds but not all. It is kept, so every benchmark and every later run of
`secot bench` times the same model.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from secot.data.build import DataSettings, build_data
from secot.files import Row, stable_hash
from secot.models.checkpoints import model_hash
from secot.models.devices import has_gpu
from secot.records.run_record import run_in
from secot.training.sft import SftSettings, train_sft

_RECIPE: Row = {"adam_beta2": 0.98, "warmup_steps": 0.05, "lr_scheduler_type": "linear"}
_RECIPE |= {"candidates": 1, "validation_count": 0}


def default_model() -> str:
    return "Qwen/Qwen2.5-0.5B" if has_gpu() else "HuggingFaceTB/SmolLM2-135M"


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "secot/bench")


def trains_in_bfloat16() -> bool:
    """A CPU does if it has instructions for that."""
    return has_gpu() or torch.cpu._is_avx512_bf16_supported()


def fine_tuned(base: str, trace: str, cache: Path) -> str:
    """An interrupted fine-tuning resumes, and a finished one is used as it is."""
    data, recipe = _for_a_gpu() if has_gpu() else _for_a_cpu(trace)
    folder = cache / f"{Path(base).name}-{trace}-{stable_hash(model_hash(base), data, recipe):x}"
    print(f"the {trace} model of the benchmarks is kept in {folder}", file=sys.stderr)
    paths = {"dataset_name": folder / "data", "output_dir": folder / "model"}
    settings = SftSettings.of(recipe | paths | {"model_name_or_path": base})
    if not _is_complete(settings.output_dir):
        worlds = {"task": "gridworld", "trace": trace, "out": folder / "data", "workers": 1}
        build_data(DataSettings.of(data | worlds))
        # Training would leave its memory and its allocator's state to the benchmark.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(train_sft, settings).result()
    return str(settings.output_dir)


def _is_complete(folder: Path) -> bool:
    run = run_in(folder)
    return bool(run and run.status == "complete")


def _for_a_gpu() -> tuple[Row, Row]:
    """The settings of the data and of training."""
    data = {"count": 4800, "task_options": {"test_size": 10}}
    return data, _RECIPE | {"examples_per_step": 16, "learning_rate": 1e-4, "max_blocks": 16}


def _for_a_cpu(trace: str) -> tuple[Row, Row]:
    """Few coordinates are learned sooner, and so are the short paths between random ends."""
    worlds = {"family": "loops", "train_size": 4, "test_size": 4, "extent": 4}
    recipe = _RECIPE | {"per_device_train_batch_size": 4, "learning_rate": 4e-4}
    recipe |= {"bf16": trains_in_bfloat16(), "export_dtype": "float32"}
    if trace == "se-cot-tree":
        return {"count": 400, "task_options": worlds}, recipe | {"max_blocks": 3}
    return {"count": 560, "task_options": worlds}, recipe
