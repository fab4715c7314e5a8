"""What the tests share: ways to run secot, small problems, and small real models."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from secot import cli
from secot.errors import UserError

ROOT = Path(__file__).parents[1]
SMALL = {"prompt": "compact", "train_size": 4, "test_size": 5, "extent": 6}
"""Gridworld options under which a tiny model trains in seconds."""

# . # G
# . . .
# S O .
WORLD = {
    "gridstart_x": 0,
    "gridstart_y": 0,
    "world_size_x": 3,
    "world_size_y": 3,
    "start": [0, 0],
    "goal": [2, 2],
    "wall": [[1, 2]],
    "pit": [[1, 0]],
}
SUMS = [
    {
        "question": f"Ann has {n} bags of 3 pears and eats 2. How many are left?",
        "answer": f"She has {n}*3=<<{n}*3={3 * n}>>{3 * n} pears.\n"
        f"That leaves {3 * n}-2=<<{3 * n}-2={3 * n - 2}>>{3 * n - 2}.\n#### {3 * n - 2}",
    }
    for n in range(1, 41)
]


def self_training_study(model, problems, folder):
    """Three rounds are planned. No round can gain enough, so the second stops."""
    rounds = {"rounds": 3, "patience": 1, "least_gain": 0.3, "problems": str(problems)}
    study = {
        "tasks": {"gridworld": {"task_options": SMALL}},
        "models": {"cot": {"path": str(model)}},
        "sft": {"max_steps": 2, "learning_rate": 1e-4},
        "eval": {"sizes": {"test": 5}, "max_new_tokens": 90},
        "methods": {"own": {"from": "base", "self_training": rounds}},
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder / "study.yaml"


def words(command, *positional, **settings):
    """A command line. Anything but text and paths is passed as JSON, which is YAML."""
    arguments = [command, *map(str, positional)]
    for key, value in settings.items():
        values = value if isinstance(value, list) else [value]
        arguments += [f"--{key}"]
        arguments += [str(v) if isinstance(v, str | Path) else json.dumps(v) for v in values]
    return arguments


def run(*arguments, **settings):
    """Run a command in this process, and return its output folder."""
    cli.run(words(*arguments, **settings))
    return settings.get("out") or settings.get("output_dir")


def refused(match, *arguments, **settings):
    with pytest.raises(UserError, match=match):
        run(*arguments, **settings)


def program(*arguments, **settings):
    return [sys.executable, "-m", "secot", *words(*arguments, **settings)]


def execute(command, status=0, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=900, **options
    )
    assert result.returncode == status, result.stdout[-2000:] + result.stderr[-6000:]
    return result


@contextmanager
def started(command, **options):
    """A process of our own, which ends with all its children when the block does."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def wait_for(condition, seconds=240, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return found


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def document(path):
    return json.loads(path.read_text())


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def public(name):
    path = ROOT.parent / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the public data ../shared/data/{name} is absent")
    return path


def graded(task, problem, text, trace_format=None, cut_off=False):
    """The row of samples.jsonl for this text."""
    from secot.evaluation.samples import Grader, Item
    from secot.records.evaluation import Conditions, Cost

    grader = Grader(task, trace_format)
    return grader.sample(Item("", "", problem), text, cut_off, Cost(), Conditions()).dump()


def gsm8k_source(folder, more=0):
    others = [{**SUMS[0], "question": f"On day {n}, {SUMS[0]['question']}"} for n in range(more)]
    save(folder / "train.jsonl", SUMS[:34] + others)
    return {"source": str(save(folder / "test.jsonl", SUMS[34:]).parent)}


def weights(folder):
    from safetensors.torch import load_file

    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other, tolerance=0.0):
    import torch

    torch.testing.assert_close(weights(one), weights(other), atol=tolerance, rtol=0)


def losses(folder, key="loss"):
    return [row[key] for row in rows(folder / "training_log.jsonl") if key in row]


def plain_logprobs(folder, prompt, continuation, temperature=1):
    """The reference for every engine: stock transformers, float32, one sequence."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *continuation]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(continuation)), continuation].tolist()


def base_model(folder, family="llama", tied=False, template=None, dead_rows=False):
    """A random model like a published base: a BOS, pad = EOS, and perhaps no chat template."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<|bos|>", "<|eos|>", "<|turn|>", "<|done|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = (
        "<think>\nStep 1\nup\ndown\nleft\nright (1, 2) #(x=3) from to Backtrack </answer> up right"
    )
    backend.train_from_iterator([text] * 3, trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<|bos|> $A", special_tokens=[("<|bos|>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=template
    )
    model = random_model(family, tokenizer, tied)
    if dead_rows:
        with torch.no_grad():
            model.get_input_embeddings().weight[2:4] = 0
            model.get_output_embeddings().weight[2:4] = 0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def widened(model, folder):
    """The same model in bfloat16, with so many more tokens that it takes TRL's fused head."""
    import torch
    from transformers import AutoModelForCausalLM

    wide = AutoModelForCausalLM.from_pretrained(shutil.copytree(model, folder))
    known = wide.config.vocab_size
    wide.resize_token_embeddings(8201, mean_resizing=False)
    with torch.no_grad():
        wide.lm_head.weight[known:] = wide.lm_head.weight[0]
    (folder / "model.safetensors").unlink()
    wide.to(torch.bfloat16).save_pretrained(folder)
    return folder


def random_model(family, tokenizer, tied):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=2048,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        initializer_range=0.08,
        tie_word_embeddings=tied,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    return AutoModelForCausalLM.from_config(config)


CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>{% "
    "endfor %}"
    "{{ '<|turn|>assistant\n' if add_generation_prompt else '' }}"
)


def isolated(*commands):
    """One command line that runs `commands` side by side, in a network of their own.

    Rendezvous stores and Slurm's daemons listen on every interface, and there only loopback exists.
    """
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a network namespace")
    jobs = "".join(f'{shlex.join(map(str, command))} & jobs="$jobs $!"; ' for command in commands)
    # With 127.0.0.1 alone, the resolver takes the machine to have no IPv4 at all.
    script = (
        f"ip link set lo up; ip address add 127.0.0.2/8 dev lo; {jobs} status=0; for job in "
        "$jobs; do wait $job || status=$?; done; "
        "exit $status"
    )
    return ["unshare", "-rn", "bash", "-c", script]


@contextmanager
def vllm_server(model, *more, **environment):
    """The URL of a real `vllm serve` on loopback."""
    from secot.engines.vllm_engine import vllm_defaults

    url = f"http://127.0.0.1:{(port := free_port())}"
    flags = [f"--{key}" + ("" if v is True else f"={v}") for key, v in vllm_defaults().items()]
    serve = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1"]
    with started([*serve, "--port", port, *flags, *more], env=os.environ | environment) as server:

        def is_up():
            assert server.poll() is None
            with suppress(httpx.ConnectError):
                return httpx.get(f"{url}/health", trust_env=False).is_success

        wait_for(is_up, pause=0.5)
        yield url
