"""Training with aids: Muon, a curriculum, gaps in the positions, and a model made from nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any

from secot.errors import UserError
from secot.files import read_json
from secot.models.checkpoints import START_EXTRAS
from secot.models.codec import Codec
from secot.models.start import Start, write_start
from secot.scratch.tiny import TINY, TinyShape, tiny_codec, tiny_config, tiny_model, token_parts
from secot.scratch.vocabularies import vocabulary_of
from secot.tasks.base import Task
from secot.traces.format import STEP_END

if TYPE_CHECKING:
    from secot.models.packing import Family

_TOKENIZER_ROWS = 1000


@dataclass(frozen=True, kw_only=True)
class AidedStart(Start):
    """A model that has weights, such as a tiny one that is trained further."""

    muon_rate: float | None
    curriculum: float
    position_gaps: int

    def augmentations(self) -> list[str]:
        gaps = f"three training rows in four skip up to {self.position_gaps:,} positions"
        return [gaps] if self.position_gaps else []

    def row_order(self, lengths: Sequence[int]) -> list[int]:
        early = round(self.curriculum * len(lengths))
        return [*sorted(range(early), key=lengths.__getitem__), *range(early, len(lengths))]

    def training_row(self, row: "Family", seed: int, codec: Codec, context: int) -> "Family":
        length = len(row.prompt) + max(len(branch.ids) for branch in row.branches)
        if not (most := min(self.position_gaps, context - length)):
            return row
        [step_end] = codec.encode_short(STEP_END)
        return row._replace(gaps=_gaps(row, most, step_end, Random(seed)))

    def optimizer(self, model: Any, arguments: Any) -> Any:
        from secot.scratch.muon import muon_optimizer

        return muon_optimizer(model, self.muon_rate, arguments) if self.muon_rate else None

    def refuse_sharding(self) -> None:
        if self.muon_rate:
            raise UserError("muon_learning_rate needs whole matrices; use DDP or one process")


def _gaps(row: "Family", most: int, step_end: int, random: Random) -> list[tuple[int, int]]:
    """Three rows in four have a gap before the reply, and half of those one between two steps."""
    total = max(0, random.randint(-most // 3, most))
    steps = (row.branches[0].ids == step_end).nonzero()[0][:-1].tolist()
    if len(row.branches) > 1 or not steps or random.random() < 0.5:
        return [(len(row.prompt) - 1, total)]
    inner = random.randint(0, total)
    return [
        (len(row.prompt) - 1, total - inner),
        (len(row.prompt) + random.choice(steps) + 1, inner),
    ]


@dataclass(frozen=True, kw_only=True)
class RandomStart(AidedStart):
    """The model `tiny`. Its tokenizer is learned from the data, and its weights are random."""

    shape: TinyShape

    @property
    def has_weights(self) -> bool:
        return False

    def require(self) -> None:
        pass

    def fingerprint(self) -> str:
        return TINY

    def codec(self, task: Task[Any], texts: Iterable[Sequence[str]]) -> tuple[Codec, int]:
        sample = [text for row in islice(texts, _TOKENIZER_ROWS) for text in row]
        return tiny_codec(sample, vocabulary_of(task), self.shape), 0

    def config(self, codec: Codec) -> Any:
        return tiny_config(self.shape, codec)

    def save(self, folder: Path, task: Task[Any], codec: Codec, known_tokens: int | None) -> None:
        parts = token_parts(vocabulary_of(task), codec) if self.shape.factored else {}
        by_id = {codec.encode(token)[0]: names for token, names in parts.items()}
        extras = {"new_rows": [], "parts": list(by_id.items())}
        write_start(folder, tiny_model(self.shape, codec), codec, extras)

    def load(self, folder: Path, dtype: str) -> tuple[Any, bool]:
        from secot.scratch.factored import factor
        from secot.scratch.look_back import look_back

        model, new_rows = super().load(folder, dtype)
        if parts := dict(read_json(folder / START_EXTRAS)["parts"]):
            factor(model, parts)
        if self.shape.look_back:  # It reads the embeddings, which `factor` draws anew.
            look_back(model)
        return model, new_rows

    def unwrap(self, model: Any) -> None:
        from secot.scratch.factored import fold

        fold(model)
