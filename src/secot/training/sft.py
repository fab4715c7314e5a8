"""`secot sft`: supervised fine-tuning on traces, as in the SES paper, with TRL's trainer.

The loss is the log-likelihood of the completion alone. We depart from a stock `SFTTrainer` in that
no row is ever truncated or padded, and in that the export is the snapshot that solves the most
validation problems. `sft_start` prepares a run, `sft_trainer` trains, and `job` leads it through.
"""

from pathlib import Path

from secot.records.checkpoint import Checkpoint
from secot.training.corpus import Corpus
from secot.training.sft_settings import SftSettings

__all__ = ["SftSettings", "train_sft"]


def train_sft(settings: SftSettings) -> Path:
    """Train, and return the folder of the exported checkpoint."""
    corpus = Corpus.open(settings.dataset_name, settings.task)
    settings.start.require()
    from secot.training import ranks, sft_start, sft_trainer
    from secot.training.job import Method, run_job

    def prepare(own: SftSettings, _: object) -> Checkpoint:
        return Checkpoint.of(ranks.on_first_rank(lambda: sft_start.prepare(own, corpus).dump()))

    method = Method(
        "sft",
        hash_inputs=lambda: {"model": settings.start.fingerprint(), **corpus.hashes()},
        prepare=prepare,
        build=sft_trainer.build,
    )
    return run_job(method, settings)
