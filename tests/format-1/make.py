"""Writes folders.tar.xz. Run it in an empty folder, with release 0.1.0 on the path."""

import os
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from secot import cli, files
from secot.errors import Interrupted

STUDY = """\
tasks: {gridworld: {task_options: {prompt: compact, train_size: 4, test_size: 5, extent: 6}}}
data: {count: 6, trace: cot}
sft: {config: sft.yaml, max_steps: 2, keep_candidates: true}
eval: {sizes: {test: 3}, max_new_tokens: 8, samples: 4}
methods: {cot: {at_steps: [1]}}
"""
SFT = """\
model_name_or_path: tiny
tiny: {hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1, num_attention_heads: 1,
       head_dim: 32, merges: 20}
learning_rate: 1e-2
max_steps: 4
candidates: 2
logging_steps: 1
validation: {max_new_tokens: 8}
"""
COMMANDS = {
    "data": "data --task gridworld --trace cot --sizes.train 8 --sizes.validation 2 --sizes.test 2 "
    "--sizes.5x5 0 --task_options.prompt compact --task_options.train_size 4 "
    "--task_options.test_size 5 --task_options.extent 6 --out",
    "sft": "sft --config sft.yaml --dataset_name data --output_dir",
    "grpo": "grpo --model_name_or_path sft --dataset_name data --max_steps 2 --candidates 1 "
    "--validation_count 0 --max_completion_length 8 --no_signal_steps 0 --output_dir",
    "eval": "eval --model sft --count 3 --chunk 2 --max_new_tokens 8 --method pass@k "
    "--samples 2 --out",
    "probe": "probe --model sft --count 3 --chunk 2 --rollouts 2 --max_new_tokens 60 "
    "--rare_effort 0 --out",
    "score": "score --task gridworld --answers eval/samples.jsonl --out",
    "study": "study study.yaml --out",
}


def extend_and_stop(journal, rows, extend=files.Journal.extend):
    extend(journal, rows)
    raise KeyboardInterrupt


if __name__ == "__main__":
    Path("study.yaml").write_text(STUDY)
    Path("sft.yaml").write_text(SFT)
    files.write_json(Path("commands.json"), COMMANDS)
    for name, command in COMMANDS.items():
        cli.run([*command.split(), name])
    os.environ["SECOT_STOP_FILE"] = "sft.yaml"
    for name in ("sft", "grpo", "eval", "probe"):
        with (
            suppress(Interrupted, KeyboardInterrupt),
            patch.object(files.Journal, "extend", extend_and_stop),
        ):
            cli.run([*COMMANDS[name].split(), f"{name}-unfinished"])
    with tarfile.open("../folders.tar.xz", "w:xz") as archive:
        archive.add(
            ".", filter=lambda f: None if f.name.endswith((".png", ".pdf", ".log", ".html")) else f
        )
