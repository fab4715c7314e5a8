"""The files that each command writes. Replacing a result deletes these, and nothing else."""

from pathlib import Path

from secot.records.data_card import DataCard
from secot.records.run_record import RunRecord

_MODEL = (
    *(
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "model-?????-of-?????.safetensors",
        "model.safetensors.index.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("secot.json", "training_keys.npy"),
)
_TRAINING = (
    *(*_MODEL, *(f"steps/*/{name}" for name in _MODEL)),
    *("training_log.jsonl", "plan.jsonl", "work"),
)
_ANSWERS = ("summary.json", ".journal.jsonl", ".journal.answers")
_PAGE = ("report.html", "findings.json")
_SHELVES = ("figures/*.png", "figures/*.pdf", "tables/*.csv", "tables/*.md", "tables/*.tex")
_DATA = ("card.json", "README.md", ".*.part")
_PATTERNS = {
    "data": (*_DATA, ".answers.jsonl"),
    "round": (*_DATA, "train.jsonl", "accepted.jsonl", "rounds.json", "best", "work"),
    "sft": _TRAINING,
    "grpo": _TRAINING,
    "eval": (*_ANSWERS, "samples.jsonl"),
    "score": (*_ANSWERS, "samples.jsonl"),
    "probe": (*_ANSWERS, "probe.jsonl", "plan.jsonl"),
    "report": _PAGE,
    "mdp": _PAGE,
}


def written_by(command: str, folder: Path) -> list[Path]:
    patterns = [*_PATTERNS[command], ".*.draft"]
    if command == "data" and (folder / "card.json").exists():
        patterns += [f"{split}.jsonl" for split in DataCard.read(folder).splits]
    recorded = RunRecord.read(folder).shelved
    named = [folder / name for name in shelved(command, folder) if name in recorded]
    return [*(path for pattern in patterns for path in folder.glob(pattern)), *named]


def shelved(command: str, folder: Path) -> list[str]:
    """A page's figures and tables. Their names vary, so a complete `run.json` lists them."""
    patterns = _SHELVES if _PATTERNS[command] is _PAGE else ()
    return sorted(str(path.relative_to(folder)) for each in patterns for path in folder.glob(each))
