"""What a trainer leaves on disk: whole checkpoints to resume from, and snapshots to choose from."""

import os
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from secot.progress import progress
from secot.runs import remove
from secot.training.ranks import gathered, on_any_rank
from secot.training.settings import TrainingSettings

STOP_FILE = "SECOT_STOP_FILE"
"""The environment variable that names a file whose appearance asks a job to save and stop."""
_WHOLE = "whole"


def last_whole_checkpoint(folder: Path) -> Path | None:
    whole = [path.parent for path in folder.glob(f"checkpoint-*/{_WHOLE}")]
    return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)


def snapshots(settings: TrainingSettings) -> dict[int, Path]:
    return dict(sorted((int(path.stem), path) for path in settings.work.glob("snapshots/*.pt")))


class Saving(TrainerCallback):
    def __init__(self, trainer: Any, settings: TrainingSettings) -> None:
        self.trainer, self.settings = trainer, settings
        self.saved_at = time.monotonic()
        self.interrupted = False
        trainer.remove_callback(ProgressCallback)
        trainer.remove_callback(PrinterCallback)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar = progress("train", state.max_steps, state.global_step, " steps")
        self.bar.disable = bool(args.process_index)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        shown = {key: f"{logs[key]:.4g}" for key in ("loss", "reward") if key in logs}
        self.bar.set_postfix(shown, refresh=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()
        step, count = state.global_step, self.settings.candidates
        if step * count // state.max_steps > (step - 1) * count // state.max_steps:
            self._snapshot(step)
        overdue = time.monotonic() - self.saved_at > 60 * self.settings.save_minutes
        asked = os.path.exists(os.environ.get(STOP_FILE, ""))
        overdue, asked = on_any_rank(args.device, overdue, asked)
        self.interrupted = asked and step < state.max_steps
        control.should_save = step < state.max_steps and (control.should_save or overdue or asked)
        control.should_training_stop |= asked

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A checkpoint counts once every rank has written its part. Only then does the last go."""
        self.trainer.accelerator.wait_for_everyone()
        if args.process_index == 0:
            newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
            (newest / _WHOLE).touch()
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                remove(older / _WHOLE, older)
        self.saved_at = time.monotonic()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.close()

    def _snapshot(self, step: int) -> None:
        first, kept = self.trainer.args.process_index == 0, {}
        for name, parameter in self.trainer.model.named_parameters():
            if parameter.requires_grad:
                whole = gathered(parameter)  # A collective, so every rank takes part.
                kept[plain_name(name)] = whole.to("cpu", copy=True) if first else None
        if not first:
            return
        path = self.settings.work / "snapshots" / f"{step}.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save(kept, path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)


def plain_name(name: str) -> str:
    for wrapper in ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."):
        name = name.replace(wrapper, "")
    return name.removeprefix("module.")
