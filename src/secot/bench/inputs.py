"""The data and models that the benchmarks share, each made once and outside any timing."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from uuid import uuid4

from secot.data.build import DataSettings, build_data
from secot.files import Row, load_rows, stable_hash, write_rows
from secot.models.provenance import read_checkpoint
from secot.settings import read_config
from secot.training.sft import SftSettings, train_sft

SMALL_WORLDS = {"prompt": "compact", "train_size": 6}
KNOWN = 80
"""Different worlds that the trained models learn by heart, to stand for models that are right."""


@dataclass
class Inputs:
    folder: Path
    model: str | None
    problems: Path | None
    tokenizer_name: str | None
    random_weights: bool = False

    def fresh(self) -> Path:
        return self.folder / f"scratch-{uuid4().hex}"

    def is_pretrained(self, model: str) -> bool:
        """Only the user's model can be, and not if secot trained it from nothing."""
        checkpoint = read_checkpoint(model)
        return model == self.model and not (checkpoint and checkpoint.origin.from_scratch)

    def data(self, **options: Any) -> Path:
        out = self.folder / f"data-{stable_hash(options)}"
        if not out.exists():
            build_data(DataSettings(task="gridworld", out=out, **options))
        return out

    @cached_property
    def known(self) -> Path:
        rows = load_rows(
            self.data(trace="direct", count=3 * KNOWN, task_options=SMALL_WORLDS) / "train.jsonl"
        )
        distinct = {str(row["prompt"]): row["problem"] for row in rows}
        write_rows(self.folder / "known.jsonl", list(distinct.values())[:KNOWN])
        return self.folder / "known.jsonl"

    def trained(self, trace: str, steps: int = 600) -> str:
        out = self.folder / f"model-{trace}-{steps}"
        if not out.exists():
            data = self.data(trace=trace, problems=self.known, task_options=SMALL_WORLDS)
            recipe = read_config(Path(__file__).parents[1] / "configs/sft/tiny.yaml")
            own: Row = {"max_steps": steps, "candidates": 1, "validation_count": 0, "curriculum": 0}
            train_sft(SftSettings.of(recipe | own | {"dataset_name": data, "output_dir": out}))
        return str(out)

    @cached_property
    def stand_in(self) -> Any:
        """Qwen's way of splitting text, with a small vocabulary learned from our traces."""
        from transformers import Qwen2Tokenizer

        rows = load_rows(self.data(count=100) / "train.jsonl")
        texts = [
            message["content"] for row in rows for message in row["prompt"] + row["completion"]
        ]
        return Qwen2Tokenizer().train_new_from_iterator(texts, 1000, show_progress=False)

    @cached_property
    def base(self) -> str:
        """The model to fine-tune: the user's, or the tiny shape with an ordinary vocabulary."""
        if self.model:
            return self._with_random_weights(self.model) if self.random_weights else self.model
        from secot.models.codec import Codec
        from secot.scratch.tiny import TinyShape, tiny_model

        out = self.fresh()
        tiny_model(TinyShape(), Codec(self.stand_in)).save_pretrained(out)
        self.stand_in.save_pretrained(out)
        return str(out)

    def _with_random_weights(self, model: str) -> str:
        import torch
        from transformers import AutoModelForCausalLM, set_seed

        from secot.models.attention import supported_config
        from secot.models.codec import Codec
        from secot.models.devices import has_gpu

        out = self.fresh()
        set_seed(0)
        with torch.device("cuda" if has_gpu() else "cpu"):
            AutoModelForCausalLM.from_config(supported_config(model)).save_pretrained(out)
        Codec.load(model).tokenizer.save_pretrained(out)
        return str(out)
