"""Evaluation through a chat endpoint: the same questions and the same judge, with no tokens."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from secot.decoding.greedy import Answer
from secot.engines.chat import ChatClient, Question, Reply
from secot.engines.settings import NEEDS_TOKENS
from secot.errors import UserError
from secot.evaluation.judge import Judge
from secot.evaluation.settings import EvalSettings
from secot.evaluation.setup import Questions, questions_for, refuse_unrepresentable
from secot.files import stable_hash
from secot.models.checkpoints import model_hash
from secot.models.codec import Codec
from secot.models.provenance import read_checkpoint
from secot.records.checkpoint import Checkpoint
from secot.records.evaluation import Conditions, Cost, Decoding, Sample


def chat_questions(settings: EvalSettings) -> Questions:
    """If the served name is also the folder of one of our checkpoints, its record applies."""
    is_ours = Path(settings.model, Checkpoint.file_name).is_file()
    if not (is_ours or settings.task):
        raise UserError("the chat engine cannot tell what a model is for, so give --task")
    asked = questions_for(settings, read_checkpoint(settings.model) if is_ours else None, None, 0)
    if asked.trace_format.tree_mode:
        raise UserError(f"tree mode: {NEEDS_TOKENS}")
    if asked.origin.from_scratch:
        codec = Codec.load(settings.model, settings.trust_remote_code)
        refuse_unrepresentable(asked.items, asked.task, codec, asked.checkpoint)
    host = urlsplit(settings.server or "").hostname
    asked.inputs["model"] = model_hash(settings.model) if is_ours else f"{settings.model}@{host}"
    return asked


def answer_by_chat(
    settings: EvalSettings, asked: Questions, journal: Path
) -> tuple[list[Sample], Decoding]:
    assert settings.server
    limits = settings.concurrency, settings.timeout_seconds
    with closing(
        ChatClient(settings.server, settings.model, *limits, settings.chat_args)
    ) as client:
        prompts = [asked.task.prompt(item.problem) for item in asked.items]
        examples = client.with_steps_kept(asked.examples, prompts[0])
        questions = [
            Question(
                item.id,
                [*examples, *prompt],
                settings.sampling_temperature,
                settings.max_new_tokens,
                stable_hash(settings.seed, item.id, prompt, number),
            )
            for item, prompt in zip(asked.items, prompts, strict=True)
            for number in range(settings.answers_each)
        ]
        replies = client.ask_all(questions, journal, go_on=settings.refused == "count")

    judge, each = Judge(settings, asked), settings.answers_each
    conditions, samples = Conditions(budget=settings.chat_budget), []
    for place, item in enumerate(asked.items):
        own = replies[place * each : (place + 1) * each]
        answers = [Answer(reply.text, reply.cut_off, reply.completion_tokens or 0) for reply in own]
        samples.append(judge.sample(item, answers, _cost(own), conditions))
    decoding = Decoding(
        engine="chat",
        context=client.context,
        temperature=settings.chat_args.get("temperature", settings.sampling_temperature),
        top_p=settings.chat_args.get("top_p", 1),
        repetition_penalty=1 if client.is_vllm else None,
        shots=asked.shots,
        chat_args=settings.chat_args,
    )
    return samples, decoding


def _cost(replies: Sequence[Reply]) -> Cost:
    def total(counts: list[int | None]) -> int | None:
        return None if None in counts else sum(count or 0 for count in counts)

    return Cost(
        calls=len(replies),
        prompt_tokens=total([reply.prompt_tokens for reply in replies]),
        completion_tokens=total([reply.completion_tokens for reply in replies]),
        seconds=sum(reply.seconds for reply in replies),
    )
