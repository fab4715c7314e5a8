"""What a trainer leaves on disk: whole checkpoints to resume from, and snapshots to choose from."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized
from transformers import TrainerCallback
from transformers.trainer_callback import PrinterCallback, ProgressCallback

from secot.files import read_json, write_json
from secot.progress import progress
from secot.records.folders import remove
from secot.stopping import STOP_AT_STEP, stop_requested
from secot.training import ranks
from secot.training.settings import TrainingSettings
from secot.training.sharding import gathered

_WHOLE, _SECONDS = "whole", "seconds"


def last_whole_checkpoint(folder: Path) -> Path | None:
    whole = [path.parent for path in folder.glob(f"checkpoint-*/{_WHOLE}")]
    return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)


class Saving(TrainerCallback):
    def __init__(self, trainer: Any, settings: TrainingSettings, resumed: Path | None) -> None:
        self.trainer, self.settings = trainer, settings
        self.began = self.saved_at = time.monotonic()
        self.earlier_seconds: float | None = 0
        if resumed:
            file = resumed / _SECONDS
            self.earlier_seconds = read_json(file) if file.exists() else None
        self.interrupted = False
        self.open_bars = ExitStack()
        """Hold it while training, so that an error closes the bar too."""
        trainer.remove_callback(ProgressCallback)
        trainer.remove_callback(PrinterCallback)

    @property
    def seconds(self) -> float | None:
        """Over all attempts. None if an earlier one did not say."""
        if self.earlier_seconds is None:
            return None
        return round(self.earlier_seconds + time.monotonic() - self.began, 1)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        bar = progress("train", state.max_steps, state.global_step, " steps")
        self.bar = self.open_bars.enter_context(bar)
        self.on_log(args, state, control, state.log_history[-1] if state.log_history else {})

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        known = (key for key in ("loss", "reward") if logs.get(key) is not None)
        self.bar.show(**{key: logs[key] for key in known})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()
        step, count = state.global_step, self.settings.candidates
        if step * count // state.max_steps > (step - 1) * count // state.max_steps:
            self._snapshot(step)
        overdue = time.monotonic() - self.saved_at > 60 * self.settings.save_minutes
        asked = stop_requested() or os.environ.get(STOP_AT_STEP) == str(step)
        overdue, asked = ranks.on_any_rank(args.device, overdue, asked)
        self.interrupted = asked and step < state.max_steps
        control.should_save = step < state.max_steps and (control.should_save or overdue or asked)
        control.should_training_stop |= asked

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A checkpoint counts once every rank has written its part. Only then does the last go."""
        ranks.wait()
        if args.process_index == 0:
            newest = Path(args.output_dir, f"checkpoint-{state.global_step}")
            write_json(newest / _SECONDS, self.seconds)
            (newest / _WHOLE).touch()
            for older in set(newest.parent.glob("checkpoint-*")) - {newest}:
                remove(older / _WHOLE, older)
        self.saved_at = time.monotonic()

    def _snapshot(self, step: int) -> None:
        # Plain weights are exported as they are, so they can already be rounded. Adapters and
        # factored embeddings are first merged, in float32.
        model, first = self.trainer.model, ranks.rank() == 0
        plain = not (self.settings.use_peft or is_parametrized(model.get_input_embeddings()))
        dtype = self.settings.exported_dtype(self.trainer.args.bf16) if plain else "float32"
        kept = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                whole = gathered(parameter)  # A collective, so every rank takes part.
                if first:
                    kept[plain_name(name)] = whole.to(getattr(torch, dtype)).to("cpu", copy=True)
        ranks.on_first_rank(lambda: self._write_snapshot(step, kept))

    def _write_snapshot(self, step: int, kept: dict[str, Any]) -> None:
        path = self.settings.work / "snapshots" / f"{step}.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save(kept, path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)


def plain_name(name: str) -> str:
    for wrapper in ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module."):
        name = name.replace(wrapper, "")
    return name.removeprefix("module.")
