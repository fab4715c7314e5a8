"""Checking whole drafts of greedy replies in advance, by scoring them.

One forward pass shows which token the model would choose at every place in a draft. The draft
stands as far as the model agrees, the model's own token stands where it first does not, and
ordinary decoding goes on from there. So the reply is the model's own, whatever the draft says.

An engine that packs follows the draft from there by itself. On any other, a short stretch is
decoded, and if it ends as some part of the draft does, what follows that part is checked.

A problem's drafts are the requests that a search is expected to make: one for a whole reply, or one
for each block of a tree. The search itself knows nothing of them. It runs on a `HeadStart` engine,
which gives the answers that the model's engine would give, and has some of them ready.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from secot.decoding.driver import Job, Search, drive
from secot.engines.base import MOST_EXTRA, DraftRecord, Engine, Query, Request, Scores
from secot.engines.batches import PASS_TOKENS, batches
from secot.engines.proposals import Proposer
from secot.models.codec import Ids

_DECODING_COST, _FOLLOWING_COST = 3, 1.5
"""To decode a token takes about as long as to score this many: plainly, and following a draft."""
_STRETCH, _FOUND_AGAIN = 24, 16
"""Tokens that are decoded after a slip, and how many of the last must be in the draft."""
_TRIAL_TOKENS = 32

_Key = tuple[Ids, Ids, Ids, float]


def _key(request: Request) -> _Key:
    """All that a greedy reply depends on, but for its budget."""
    return request.prompt, request.prefill, request.stop, request.temperature


def _proposed(request: Request) -> Ids:
    return request.draft[len(request.prefill) :]


def _is_whole(reply: Ids, request: Request) -> bool:
    return len(reply) >= request.max_tokens or (bool(reply) and reply[-1] in request.stop)


@dataclass
class _Problem:
    requests: list[Request]
    cost: int
    """Of one check, in scored tokens."""
    seconds: float = 0


class HeadStart(Engine):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.name, self.context = engine, engine.name, engine.context
        self.record = DraftRecord()
        self._token_cost = _FOLLOWING_COST if engine.packs else _DECODING_COST
        self._starts: dict[_Key, Ids] = {}
        self._expected: dict[_Key, Ids] = {}
        self._last_expected: dict[Ids, Ids] = {}
        """For each prompt. It shows the format to a request that was not expected."""

    def check(self, drafts: Sequence[Sequence[Request]]) -> list[float]:
        """Check each problem's drafts, for as long as that pays. Returns the seconds of each.

        At first, `MOST_EXTRA` of the prompts is spare. Checks after a slip may stake the same share
        of what is spare once the first checks are done.
        """
        problems = []
        for requests in map(self._fitted, drafts):
            problems.append(_Problem(requests, self._cost(requests)))
            for request in requests:
                self._expected[_key(request)] = _proposed(request)
                self._last_expected[request.prompt] = _proposed(request)
        waiting = deque(p for p in problems if p.requests and self._saving(p, _proposed) > p.cost)
        spare = MOST_EXTRA * sum(len(requests[0].prompt) for requests in drafts if requests)
        # An engine that packs has an allowance of its own for drafts that are always wrong.
        if waiting and (self.engine.packs or waiting[0].cost > spare):
            spare = max(spare, waiting[0].cost) if self._begins_alike(waiting) else 0
        spare = self._in_waves(waiting, spare, self._check_whole)[1] * MOST_EXTRA
        slipped = problems
        while slipped := [problem for problem in slipped if self._may_return(problem)]:
            slipped, spare = self._in_waves(deque(slipped), spare, self._check_again)
        return [problem.seconds for problem in problems]

    def _in_waves(
        self, waiting: deque[_Problem], spare: float, check: Callable[[_Problem], Search[float]]
    ) -> tuple[list[_Problem], float]:
        """No wave costs more than is spare. Returns those whose check paid, and what is left.

        A check that pays adds what it saved, and any other takes away what it cost.
        """
        paid = []
        while waiting and waiting[0].cost <= spare:
            wave = []
            while waiting and waiting[0].cost <= spare:
                wave.append(waiting.popleft())
                spare -= wave[-1].cost
            results = drive(self.engine, list(map(check, wave)))
            for problem, (saved, spent) in zip(wave, results, strict=True):
                problem.seconds += spent.seconds
                if saved > problem.cost:
                    paid.append(problem)
                    spare += saved
        return paid, spare

    def _cost(self, requests: Sequence[Request]) -> int:
        return self.engine.scoring_cost(list(map(_query, requests)))

    def _saving(self, problem: _Problem, start_of: Callable[[Request], Ids]) -> float:
        """In scored tokens. Where nothing is left to decode, the prompt is not computed again."""
        starts = list(map(start_of, problem.requests))
        is_done = all(map(_is_whole, starts, problem.requests))
        return self._token_cost * sum(map(len, starts)) + is_done * len(problem.requests[0].prompt)

    def _may_return(self, problem: _Problem) -> bool:
        """Whether it is one reply that has left its draft, with enough to go to repay a check."""
        if self.engine.packs or len(problem.requests) != 1:
            return False
        [request] = problem.requests
        start = self._start(request)
        left = len(_proposed(request)) - len(start) - _STRETCH
        return (
            bool(start) and not _is_whole(start, request) and self._token_cost * left > problem.cost
        )

    def _begins_alike(self, problems: Sequence[_Problem]) -> bool:
        """A few decoded tokens show cheaply whether a model writes anything like its drafts.

        They are kept. An engine that packs also keeps the prompts, so there many share the steps.
        """
        most = PASS_TOKENS if self.engine.packs else 0
        tried = next(batches(problems, lambda problem: len(problem.requests[0].prompt), most))
        results = drive(self.engine, [self._begin(problem.requests[0]) for problem in tried])
        for problem, (_, spent) in zip(tried, results, strict=True):
            problem.seconds += spent.seconds
        return any(is_alike for is_alike, _ in results)

    def _begin(self, request: Request) -> Search[bool]:
        [start] = yield [request._replace(max_tokens=min(request.max_tokens, _TRIAL_TOKENS))]
        self._starts[_key(request)] = start
        return start == _proposed(request)[:_TRIAL_TOKENS]

    def _check_whole(self, problem: _Problem) -> Search[float]:
        yield from self._check(problem.requests)
        return self._saving(problem, self._start)

    def _check_again(self, problem: _Problem) -> Search[float]:
        [request] = problem.requests
        start = self._start(request)
        [stretch] = yield [_after(request, start)._replace(max_tokens=_STRETCH)]
        self._starts[_key(request)] = start = start + stretch
        written = request.prefill + start
        guess = Proposer(request.draft, written).guess(len(request.draft))
        if _is_whole(start, request) or guess.matched < _FOUND_AGAIN:
            return 0
        yield from self._check(self._fitted([request._replace(draft=written + guess.tokens)]))
        return self._token_cost * (len(self._start(request)) - len(start))

    def _fitted(self, requests: Sequence[Request]) -> list[Request]:
        """Those that have a draft, cut to the budget and the context."""
        fitted = []
        for request in requests:
            free = max(0, self.context - len(request.prompt) - 1)
            most = min(len(request.prefill) + request.max_tokens, free)
            fitted.append(request._replace(draft=request.draft[:most]))
        return [request for request in fitted if _proposed(request) and not request.temperature]

    def _check(self, requests: Sequence[Request]) -> Search[None]:
        """Keep the start of each reply."""
        self.record.checked += self._cost(requests)
        for request, scores in zip(requests, (yield list(map(_query, requests))), strict=True):
            own = []
            chosen = scores.best[len(request.prefill) :]
            for token, proposed in zip(chosen, _proposed(request), strict=True):
                own.append(token)
                if token != proposed or token in request.stop:
                    break
            self.record.accepted += max(0, len(own) - len(self._start(request)))
            self._starts[_key(request)] = tuple(own)

    def ready(self, jobs: Sequence[Job]) -> list[Ids] | None:
        """For the driver: the replies, if none is left to decode."""
        replies = []
        for job in jobs:
            if not isinstance(job, Request) or not _is_whole(reply := self._start(job), job):
                return None
            replies.append(reply)
        return replies

    def _start(self, request: Request) -> Ids:
        return self._starts.get(_key(request), ())[: request.max_tokens]

    def _generate(self, requests: Sequence[Request]) -> list[Ids]:
        starts = list(map(self._start, requests))
        unfinished = {
            number: _after(self._with_draft(r), start)
            for number, (r, start) in enumerate(zip(requests, starts, strict=True))
            if not _is_whole(start, r)
        }
        rests = dict(zip(unfinished, self.engine.generate([*unfinished.values()]), strict=True))
        return [start + rests.get(number, ()) for number, start in enumerate(starts)]

    def _with_draft(self, request: Request) -> Request:
        expected = self._expected.get(_key(request)) or self._last_expected.get(request.prompt)
        return request._replace(draft=request.prefill + expected) if expected else request

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return self.engine.score(queries)

    def clock(self) -> float:
        return self.engine.clock()


def _after(request: Request, start: Ids) -> Request:
    left = request.max_tokens - len(start)
    return request._replace(prefill=request.prefill + start, max_tokens=left)


def _query(request: Request) -> Query:
    return Query(request.prompt, request.prefill + _proposed(request))
