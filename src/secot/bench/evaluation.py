"""The benchmarks of `secot eval`: whole replies, tree mode, and a model that is always wrong."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from secot.bench.inputs import Exam, Inputs
from secot.bench.peers import decoding
from secot.bench.peers.backends import Backend
from secot.bench.sides import our_side, peer_sides
from secot.bench.timing import Case, Outcome, rates_agree
from secot.engines.base import Engine
from secot.evaluation.evaluator import Evaluator
from secot.models.attention import load_model
from secot.models.checkpoints import config_file
from secot.records.checkpoint import Checkpoint
from secot.records.evaluation import Attempt, Sample
from secot.traces.format import END_THINK, THINK, Trace

ONE_SEQUENCE: tuple[Trace, ...] = ("cot", "se-cot", "direct")
_WRONG_TOKENS = 64


def evaluated(exam: Exam, engine: Engine) -> Outcome:
    """The texts that the model wrote. In tree mode, the answer is the decoder's and is left out."""
    rows = Evaluator(exam.settings, exam.setup, engine.context).rows(engine, exam.setup.items)
    attempts: list[Attempt | Sample] = []
    for sample in map(Sample.of, rows):
        attempts += sample.attempts or [sample]
    texts = [attempt.completion for attempt in attempts]
    if exam.setup.trace_format.tree_mode:
        texts = [text.partition(END_THINK)[0] for text in texts]
    return Outcome(texts, fmean(attempt.correct for attempt in attempts))


def _replies(exam: Exam, backend: Backend) -> Outcome:
    sampling = exam.settings.sampling_temperature, exam.settings.answers_each
    groups = decoding.replies(backend, exam.chats, exam.max_tokens, *sampling)
    solved = [exam.solves(n, text) for n, texts in enumerate(groups) for text in texts]
    return Outcome([text for texts in groups for text in texts], fmean(solved))


def _trees(exam: Exam, backend: Backend) -> Outcome:
    task, direction = exam.setup.task, exam.setup.trace_format.search_direction
    budgets = exam.max_tokens, exam.settings.block_tokens
    trees = decoding.trees(backend, exam.chats, exam.setup.codec.chat.reply(THINK), *budgets)
    answers = (task.read_answer(tree.solution or [], direction) for tree in trees)
    solved = [exam.solves(n, f"<answer>{answer}</answer>") for n, answer in enumerate(answers)]
    return Outcome([THINK + "\n".join(tree.blocks) for tree in trees], fmean(solved))


def one_sequence(inputs: Inputs) -> Iterator[Case]:
    if not (model := inputs.checkpoint(*ONE_SEQUENCE)):
        return
    size = inputs.size(16, 128)
    for count in [size] if inputs.settings.count else [size, 4 * size]:
        exam = inputs.exam(model, count)
        peers = peer_sides(exam, _replies, shares_prompts=False)
        case = f"greedy {exam.setup.trace_format.trace}"
        yield Case(case, exam.size, 5, our_side(exam, evaluated), peers, facts=exam.facts)
    exam = inputs.exam(model, inputs.size(8, 128)).but(method="pass@k")
    samples = exam.settings.samples
    sides = our_side(exam, evaluated), peer_sides(exam, _replies)
    agree = partial(rates_agree, samples * exam.size)
    yield Case(f"pass@{samples}", exam.size, 3, *sides, agree, exam.facts)


def tree_mode(inputs: Inputs) -> Iterator[Case]:
    if model := inputs.checkpoint("se-cot-tree"):
        exam = inputs.exam(model, inputs.size(8, 128))
        sides = our_side(exam, evaluated), peer_sides(exam, _trees)
        yield Case("greedy se-cot-tree", exam.size, 5, *sides, facts=exam.facts)


def always_wrong(inputs: Inputs) -> Iterator[Case]:
    """Drafts may cost such a model a tenth more time."""
    if model := inputs.checkpoint(*ONE_SEQUENCE) or inputs.checkpoint("se-cot-tree"):
        spoilt = _with_shifted_head(model, inputs.fresh())
        exam = inputs.exam(spoilt, inputs.size(16, 128)).but(max_new_tokens=_WRONG_TOKENS)
        peers = {"secot without drafts": our_side(exam.but(draft=False), evaluated)}
        ours, facts = our_side(exam, evaluated), exam.facts | {"model": model}
        yield Case("a model that is always wrong", exam.size, 0.91, ours, peers, facts=facts)


def _with_shifted_head(model: str, out: Path) -> str:
    """A copy that writes the next token of the vocabulary in place of the one that it means."""
    copy = load_model(model, "auto")
    head = copy.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.roll(1, 0))
    copy.config.tie_word_embeddings = False
    copy.save_pretrained(out)
    for pattern in ("tokenizer*", "chat_template*", Checkpoint.file_name):
        for file in config_file(model).parent.glob(pattern):
            shutil.copy(file, out)
    return str(out)
