"""`training_log.jsonl`, written as it grows, and the same whether or not the run was resumed.

A row averages the steps since the row before. The trainer saves no such running sums, so a run
that resumes between two rows would average too few steps. So each rank saves its own.
"""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from secot.files import Journal, Row, read_json, write_json, write_rows

_OF_THE_LAST_ATTEMPT = ("train_runtime", "train_samples_per_second", "train_steps_per_second")
"""The trainer's closing row has these. `run.json` has the time of all attempts."""


class TrainingLog(TrainerCallback):
    """It must come before the callback that declares a checkpoint whole."""

    def __init__(self, trainer: Any, path: Path, resumed: Path | None) -> None:
        self.trainer, self.path, self.resumed = trainer, path, resumed
        self.knows_all_steps = resumed is None
        """A checkpoint of 0.1.0 has no sums, so the mean loss of its run is unknown."""

    def _sums_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"log-sums-{self.trainer.args.process_index}.json"

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.resumed and self._sums_file(self.resumed).exists():
            sums, trainer = read_json(self._sums_file(self.resumed)), self.trainer
            self.knows_all_steps = sums["knows_all_steps"]
            trainer._tr_loss.fill_(sums["loss_since_row"])
            trainer._total_loss_scalar = sums["loss_until_row"]
            trainer._globalstep_last_logged = sums["step_of_row"]
            trainer._metrics["train"].update(sums["metrics_since_row"])
        if args.process_index == 0:
            # Rows after the checkpoint are of steps that will be taken again.
            write_rows(self.path, state.log_history)
            self.journal = Journal(self.path)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.process_index == 0 and "train_loss" not in state.log_history[-1]:
            self.journal.extend(state.log_history[-1:])

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        sums = {
            "knows_all_steps": self.knows_all_steps,
            "loss_since_row": self.trainer._tr_loss.item(),
            "loss_until_row": self.trainer._total_loss_scalar,
            "step_of_row": self.trainer._globalstep_last_logged,
            "metrics_since_row": self.trainer._metrics["train"],
        }
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        write_json(self._sums_file(checkpoint), sums)

    def rows(self) -> list[Row]:
        """Of a finished run, with the closing row's mean loss taken over all attempts."""
        *rows, closing = self.trainer.state.log_history
        if not self.knows_all_steps:
            return list(rows)
        closing = {key: value for key, value in closing.items() if key not in _OF_THE_LAST_ATTEMPT}
        mean_loss = self.trainer._total_loss_scalar / self.trainer.state.global_step
        return [*rows, closing | {"train_loss": mean_loss}]
