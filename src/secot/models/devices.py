"""Whether work runs on a GPU. A job that was given one never falls back to the CPU."""

import os

from secot.errors import UserError, one_line

_NO_DEVICES = ("", "-1", "NoDevFiles")


def has_gpu() -> bool:
    import torch

    if torch.cuda.is_available():
        return True
    if evidence := _evidence_of_gpus():
        raise UserError(
            f"this job was given GPUs ({evidence}), but torch {torch.__version__} cannot use them: "
            f"{_why_cuda_fails()}. Install a torch that suits the driver, or set "
            "CUDA_VISIBLE_DEVICES= to run on the CPU"
        )
    return False


def is_out_of_memory(error: Exception) -> bool:
    """torch asks NVML before it words that error, and in some containers that fails first."""
    return any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED", "NVML_SUCCESS"))


def _evidence_of_gpus() -> str | None:
    import torch

    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return None if visible.strip() in _NO_DEVICES else f"CUDA_VISIBLE_DEVICES={visible}"
    if (allocated := os.environ.get("SLURM_GPUS_ON_NODE", "0")) != "0":
        return f"SLURM_GPUS_ON_NODE={allocated}"
    # torch counts through NVML, which also answers for a driver that is too old for its CUDA.
    count = torch.cuda.device_count()
    return f"the driver lists {count}" if count else None


def _why_cuda_fails() -> str:
    import torch

    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return one_line(error).rstrip(".")
    return "CUDA did not start"
