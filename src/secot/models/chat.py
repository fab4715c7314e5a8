"""A model's chat template, and how a trace fits into it.

Our traces are `<think>`, steps, `</think>` and an answer. Templates for reasoning models have ideas
of their own about those tags. Nothing here knows a template by name: each is asked what it does.

    the prompt ends in      a trace goes on with            as in
    nothing of the kind     <think> steps </think> answer   Llama, Qwen3
    <think>                 steps </think> answer           DeepSeek-R1-Distill
    </think>                steps answer                    Qwen3.5 without thinking
    an unfinished header    its rest, then the whole trace  gpt-oss

SFT changes the template of the last three kinds into the first, and the checkpoint keeps it. So a
trained model writes whole traces, in secot and elsewhere.
"""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from secot.errors import UserError, one_line
from secot.tasks.base import Message
from secot.traces.format import END_THINK, THINK

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt else '' }}"
)
"""For base models. It needs no token that pre-training left untouched."""

TODAY = datetime(2024, 7, 26)
"""For templates that write the date. Llama's own fall back on this one."""

_OPEN, _CLOSE = THINK.strip(), END_THINK.strip()
_TAGS_AT_THE_END = re.compile(r"(</?think>\s*)+\Z")
_QUESTION, _THOUGHT, _REPLY, _NEXT = "?1?", "%%", "@@", "?2?"


def _turns(*contents: str) -> list[Message]:
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": content} for n, content in enumerate(contents)]


class Chat:
    def __init__(self, tokenizer: Any, whole_traces: bool = False) -> None:
        """`whole_traces`: the model was trained to write them, however its prompt ends."""
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer, self.whole_traces = tokenizer, whole_traces
        self._in_parts = False
        """Templates for pictures take a message as a list of parts, and drop a plain string."""
        if not self._shows_questions():
            self._in_parts = True
            if _QUESTION not in self._bare_prompt:
                raise UserError(f"the chat template of {tokenizer.name_or_path} drops the question")

    def _shows_questions(self) -> bool:
        try:
            return _QUESTION in self._render(_turns(_QUESTION))
        except UserError:
            return False

    def _render(self, messages: Sequence[Any], as_prompt: bool = True) -> str:
        from jinja2 import TemplateError

        if self._in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=as_prompt,
                strftime_now=TODAY.strftime,
            )
        except (TemplateError, TypeError) as error:
            name = self.tokenizer.name_or_path
            raise UserError(f"the chat template of {name} fails: {one_line(error)}") from None

    def prompt(self, messages: Sequence[Message]) -> str:
        """Earlier replies are worked examples, and keep their steps whatever the template does."""
        traces = {
            number: message["content"]
            for number, message in enumerate(messages)
            if message["role"] == "assistant" and message["content"].startswith(THINK)
        }
        own = self._render(messages)
        if not traces or self._keeps_steps(own, list(traces.values())):
            return own
        stand_ins = {number: f"\ue000{number}\ue001" for number in traces}
        rest = self._render(
            [m | {"content": stand_ins.get(n, m["content"])} for n, m in enumerate(messages)]
        )
        text = ""
        for number, trace in traces.items():
            before, found, rest = rest.partition(stand_ins[number])
            if not found:
                name = self.tokenizer.name_or_path
                raise UserError(f"shots: the chat template of {name} drops earlier replies")
            text += _TAGS_AT_THE_END.sub("", before) + self._tags + self._after_tags(trace)
        return text + rest

    def _keeps_steps(self, prompt: str, traces: Sequence[str]) -> bool:
        """Whether each trace has its steps in the prompt, between one pair of tags."""
        steps = (trace.removeprefix(THINK).partition(END_THINK)[0] for trace in traces)
        added = {prompt.count(tag) - self._bare_prompt.count(tag) for tag in (_OPEN, _CLOSE)}
        return added == {len(traces)} and all(text in prompt for text in steps)

    @cached_property
    def _bare_prompt(self) -> str:
        return self._render(_turns(_QUESTION))

    @cached_property
    def _tags(self) -> str:
        """The think tags that a prompt ends in."""
        found = _TAGS_AT_THE_END.search(self._bare_prompt)
        return found[0] if found and not self.whole_traces else ""

    @cached_property
    def _header(self) -> str:
        """What the template writes between a prompt and its reply, such as a channel's name."""
        prompt = self._bare_prompt
        before = self._render(_turns(_QUESTION, _REPLY), as_prompt=False).rpartition(_REPLY)[0]
        header = before.removeprefix(prompt) if before.startswith(prompt) else ""
        return header if header.strip() and _CLOSE not in header and not self.whole_traces else ""

    def reply(self, trace: str) -> str:
        """A trace, or its start, as it goes on from a prompt."""
        return self._header + self._after_tags(trace) if trace else ""

    def before_an_answer(self) -> str:
        """What must follow a prompt for the model to answer at once."""
        return self.reply(_REPLY).removesuffix(_REPLY)

    def _after_tags(self, trace: str) -> str:
        if not self._tags:
            return trace
        if _CLOSE in self._tags:
            return trace.removeprefix(THINK).replace(END_THINK, "\n")
        if not trace.startswith(THINK):  # A direct answer.
            return END_THINK + trace
        return trace.removeprefix(THINK if self._tags.endswith("\n") else _OPEN)

    def template_for_whole_traces(self) -> Any:
        """This template, with its prompts ending just where a whole trace begins."""
        if not (self._tags or self._header):
            return self.tokenizer.chat_template
        tags, header = json.dumps(self._tags), json.dumps(self._header, ensure_ascii=False)
        # Jinja drops a template's last line break, and would trim white space beside our tags.
        own = self.tokenizer.get_chat_template().removesuffix("\n")
        return (
            "{% set whole_text %}{{ '' }}" + own + "{{ '' }}{% endset %}"
            "{% if add_generation_prompt and whole_text.endswith(" + tags + ") %}"
            "{{ whole_text[: whole_text | length - " + f"{len(self._tags)}] + {header}" + " }}"
            "{% else %}{{ whole_text }}{% endif %}"
        )

    def after_a_reply(self) -> tuple[str, str]:
        """What follows a reply at the end of a chat, and what follows it before the next turn."""
        last = self._render(_turns(_QUESTION, _REPLY), as_prompt=False)
        earlier = self._render(_turns(_QUESTION, _REPLY, _NEXT)).rpartition(_NEXT)[0]
        return last.rpartition(_REPLY)[2], earlier.rpartition(_REPLY)[2]

    def after_a_thought(self) -> str:
        """What stands between a model's reasoning and its reply, if the template parts them."""
        question, reply = _turns(_QUESTION, _REPLY)
        reasoned = {**reply, "reasoning_content": _THOUGHT, "thinking": _THOUGHT}
        before = self._render([question, reasoned], as_prompt=False).rpartition(_REPLY)[0]
        return before.partition(_THOUGHT)[2]
