"""Asking a model for one step at a time: to propose it, and to judge it.

A path is shown as the start of a chain of thought. A model that secot did not train learns that
format from worked examples in the prompt.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from secot.decoding.driver import Search
from secot.engines.base import Choice, Query, Request
from secot.errors import UserError
from secot.files import stable_hash
from secot.models.codec import Codec, Ids
from secot.search.breadth_first import single_path
from secot.search.tree import Branch
from secot.tasks.base import Message, Task, user
from secot.traces.format import DEAD, END_THINK, LIVE, TERMINAL, THINK, TraceFormat
from secot.traces.parser import Line, parse_trace, state_after
from secot.traces.writer import shows_state, write_steps

Chain = tuple[Branch, ...]


class Proposals(NamedTuple):
    branches: list[Branch]
    """One for each meaning, in the order of their first appearance."""
    counts: Counter[str]
    """Samples for each meaning."""


class Stepper:
    def __init__(
        self,
        codec: Codec,
        task: Task[Any],
        trace_format: TraceFormat,
        temperature: float,
        step_tokens: int,
    ) -> None:
        self.codec, self.task = codec, task
        self.trace_format = TraceFormat(
            trace="cot", direction=trace_format.search_direction, backtrack=False
        ).resolve(task)
        self.temperature, self.step_tokens = temperature, step_tokens
        self._backtracks = trace_format.trace == "cot" and trace_format.backtrack
        self._two_lines = shows_state(task, self.trace_format)
        # Where a tokenizer joins a line break to the next word, the model has to write the break.
        self._break = "" if codec.joins_line_breaks else "\n"
        endings = "]" if self._two_lines else "]" + self._break
        self._stop = (*codec.ids_containing(*endings), *codec.stop_ids)

    def written(self, path: Chain, ending: str = "") -> str:
        steps = write_steps(self.task, single_path("", path), self.trace_format) if path else []
        return self.codec.chat.reply(THINK + "\n".join(steps) + ending)

    def closed(self, path: Chain) -> str:
        """The path, with nothing left for the model to write but its conclusion."""
        return self.written(path, "" if self._backtracks else END_THINK)

    def _lead(self, path: Chain) -> str:
        return self.written(path) + "\n" * bool(path) + f"Step {len(path) + 1}"

    def propose(self, prompt: Ids, path: Chain, samples: int, seed: int) -> Search[Proposals]:
        lead = self._lead(path) + self._break
        prefill = self.codec.encode(lead)
        request = Request(prompt, prefill, self.step_tokens, self._stop, self.temperature)
        replies = yield [request._replace(seed=stable_hash(seed, lead, n)) for n in range(samples)]
        branches: dict[str, Branch] = {}
        counts: Counter[str] = Counter()
        for ids in replies:
            if ids and ids[-1] in self._stop and (line := self._read(self.codec.decode(ids))):
                state = state_after(line, path[-1].state if path else "", self.task.state_style)
                status: Any = {TERMINAL: "goal", DEAD: "dead"}.get(line.marker, "live")
                meaning = self.task.meaning(line.action)
                branches.setdefault(meaning, Branch(line.action, state, status))
                counts[meaning] += 1
        return Proposals(list(branches.values()), counts)

    def _read(self, text: str) -> Line | None:
        """The one line in a reply; None if it would not survive being written into a trace."""
        steps = parse_trace(text) or parse_trace(text.partition("[")[0] + LIVE)
        line = steps[0].lines[0] if steps and steps[0].lines else None
        if line is None or bool(line.state) != self._two_lines or "\n" in (line.state or ""):
            return None
        tags = ("answer>", "think>", "[SEP", "<|")
        return None if any(tag in f"{line.action} {line.state}" for tag in tags) else line

    def likelihoods(
        self, prompt: Ids, paths: Sequence[Chain], temperature: float = 1
    ) -> Search[list[float]]:
        """The log-probability of each path's last step."""
        queries = []
        for path in paths:
            lead, whole = self.codec.encode_all([self._lead(path[:-1]), self.written(path)])
            queries.append(Query(prompt + lead, whole[len(lead) :], temperature))
        return [sum(scores.logprobs) for scores in (yield queries)]

    def judge(
        self,
        problem: Sequence[Message],
        paths: Sequence[Chain],
        question: str,
        words: Sequence[str],
    ) -> Search[list[list[float]]]:
        """For each path, the model's choice among `words` in reply to `question`.

        A word counts by its first token, so one next-token query serves a path.
        """
        tokens = tuple(self.codec.encode_short(word)[0] for word in words)
        if len(set(tokens)) < len(words):
            raise UserError(f"this tokenizer begins {' and '.join(words)} with the same token")
        # The word must come at once, also where the prompt would have the model think first.
        lead = self.codec.encode(self.codec.chat.before_an_answer())
        statement = "\n".join(m["content"] for m in problem if m["role"] == "user")
        choices = []
        for path in paths:
            lines = (f"{b.action} {b.state}" if self._two_lines else b.action for b in path)
            text = "\n".join([statement, "", "Steps so far:", *lines, "", question])
            choices.append(Choice(self.codec.prompt_ids(user(text)) + lead, tokens))
        return [shares(logprobs) for logprobs in (yield choices)]


def shares(logprobs: Sequence[float]) -> list[float]:
    odds = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
    return [value / sum(odds) for value in odds]
