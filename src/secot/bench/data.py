"""The benchmark of `secot data`: writing traces, against merely tokenizing them."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from secot.bench.inputs import Inputs
from secot.bench.timing import Case, Outcome
from secot.data.build import DataSettings, build_data
from secot.files import read_rows
from secot.models.codec import Codec
from secot.records.folders import remove


def _texts(folder: Path) -> list[str]:
    rows = (row for _, row in read_rows(folder / "train.jsonl"))
    return ["\n".join(m["content"] for m in row["prompt"] + row["completion"]) for row in rows]


def _stand_in(inputs: Inputs) -> Any:
    """Qwen's way of splitting text, with a small vocabulary learned from our traces."""
    from transformers import Qwen2Tokenizer

    texts = _texts(inputs.data(count=100))
    return Qwen2Tokenizer().train_new_from_iterator(texts, 1000, show_progress=False)


def _tokenized(tokenizer: Any, texts: list[str]) -> Outcome:
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    chunks = (texts[at : at + 1000] for at in range(0, len(texts), 1000))
    return Outcome(sum(len(encoding) for chunk in chunks for encoding in encode(chunk)))


def data(inputs: Inputs) -> Iterator[Case]:
    name, out = inputs.settings.tokenizer, inputs.fresh()
    tokenizer = Codec.load(name).tokenizer if name else _stand_in(inputs)

    def ours(size: int) -> Callable[[], Outcome]:
        remove(out)
        return lambda: Outcome(build_data(DataSettings(task="gridworld", count=size, out=out)))

    label = Path(name).name if name else "a stand-in for Qwen, as --tokenizer is not given"
    peers = {f"tokenizing with {label}": lambda: partial(_tokenized, tokenizer, _texts(out))}
    for size in [count] if (count := inputs.settings.count) else [5_000, 50_000]:
        yield Case("se-cot traces", size, 1, partial(ours, size), peers, agree=None)
