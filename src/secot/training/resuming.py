"""What both trainers change in `Trainer`, so that a resumed run equals an unbroken one."""

from typing import Any

from torch.distributed.tensor.experimental import implicit_replication
from transformers import Trainer


class ResumingTrainer(Trainer):
    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        # peft saves trained embeddings whole, and FSDP2's shards refuse a whole tensor.
        with implicit_replication():
            super()._load_from_checkpoint(*arguments, **options)

    def _run_epoch(self, model: Any, epoch: int, train_dataloader: Any, **options: Any) -> None:
        # With several ranks, a loader that skips ahead wraps the sampler too deeply for the
        # trainer to tell it the epoch. A later epoch would go on in the first one's order.
        layer = train_dataloader
        while layer is not None:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
            layer = getattr(layer, "batch_sampler", None) or getattr(layer, "sampler", None)
        super()._run_epoch(model=model, epoch=epoch, train_dataloader=train_dataloader, **options)

    def create_model_card(self, *arguments: Any, **options: Any) -> None:
        """Checkpoints for resuming need none."""

    def release(self) -> None:
        """Free the GPU for validation."""
        self.accelerator.free_memory()
