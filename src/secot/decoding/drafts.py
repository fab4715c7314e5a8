"""Checking whole drafts of greedy replies in advance, by scoring them.

One forward pass shows which token the model would choose at every place in a draft. The draft
stands as far as the model agrees, the model's own token stands where it first does not, and
ordinary decoding goes on from there. So the reply is the model's own, whatever the draft says.

A problem's drafts are the requests that a search is expected to make: one for a whole reply, or one
for each block of a tree. The search itself knows nothing of them. It runs on a `HeadStart` engine,
which gives the answers that the model's engine would give, and has some of them ready.
"""

from collections import deque
from collections.abc import Sequence

from secot.decoding.driver import Job, Search, drive
from secot.engines.base import MOST_EXTRA, DraftRecord, Engine, Query, Request, Scores
from secot.models.codec import Ids

_DECODING_COST = 3
"""To decode a token takes about as long as to score this many."""
_TRIAL_REQUESTS, _TRIAL_TOKENS = 2, 32

_Key = tuple[Ids, Ids, Ids, float]


def _key(request: Request) -> _Key:
    """All that a greedy reply depends on, but for its budget."""
    return request.prompt, request.prefill, request.stop, request.temperature


def _proposed(request: Request) -> Ids:
    return request.draft[len(request.prefill) :]


def _is_whole(reply: Ids, request: Request) -> bool:
    return len(reply) >= request.max_tokens or (bool(reply) and reply[-1] in request.stop)


def _saving(requests: Sequence[Request], starts: Sequence[Ids]) -> int:
    """In scored tokens. Where nothing is left to decode, the prompt is not computed again."""
    prompt = len(requests[0].prompt) if all(map(_is_whole, starts, requests)) else 0
    return _DECODING_COST * sum(map(len, starts)) + prompt


class HeadStart(Engine):
    def __init__(self, engine: Engine) -> None:
        self.engine, self.name, self.context = engine, engine.name, engine.context
        self.record = DraftRecord()
        self._starts: dict[_Key, Ids] = {}

    def check(self, problems: Sequence[Sequence[Request]]) -> list[float]:
        """Check each problem's drafts, for as long as that pays. Returns the seconds of each.

        Checks go in waves that cost no more than is spare. At first that is `MOST_EXTRA` of the
        prompts. A check that pays adds what it saved, and any other takes away what it cost.
        """
        fitted = [self._fitted(requests) for requests in problems]
        costs = [self.engine.scoring_cost(list(map(_query, requests))) for requests in fitted]
        waiting = deque(
            number
            for number, requests in enumerate(fitted)
            if requests and _saving(requests, list(map(_proposed, requests))) > costs[number]
        )
        seconds = [0.0] * len(problems)
        spare = MOST_EXTRA * sum(len(requests[0].prompt) for requests in problems if requests)
        if waiting and costs[first := waiting[0]] > spare:
            [(begins_alike, trial)] = drive(self.engine, [_begins_alike(fitted[first])])
            seconds[first] = trial.seconds
            spare = costs[first] if begins_alike else 0
        while waiting and costs[waiting[0]] <= spare:
            wave = []
            while waiting and costs[waiting[0]] <= spare:
                wave.append(waiting.popleft())
                spare -= costs[wave[-1]]
            results = drive(self.engine, [self._check(fitted[number]) for number in wave])
            for number, (starts, spent) in zip(wave, results, strict=True):
                seconds[number] += spent.seconds
                self.record.checked += costs[number]
                self.record.accepted += sum(map(len, starts))
                if (saved := _saving(fitted[number], starts)) > costs[number]:
                    spare += saved
        return seconds

    def _fitted(self, requests: Sequence[Request]) -> list[Request]:
        """Those that have a draft, cut to the budget and the context."""
        fitted = []
        for request in requests:
            free = max(0, self.context - len(request.prompt) - 1)
            most = min(len(request.prefill) + request.max_tokens, free)
            fitted.append(request._replace(draft=request.draft[:most]))
        return [request for request in fitted if _proposed(request) and not request.temperature]

    def _check(self, requests: Sequence[Request]) -> Search[list[Ids]]:
        """The start of each reply, which is also kept."""
        for request, scores in zip(requests, (yield list(map(_query, requests))), strict=True):
            own = []
            chosen = scores.best[len(request.prefill) :]
            for token, proposed in zip(chosen, _proposed(request), strict=True):
                own.append(token)
                if token != proposed or token in request.stop:
                    break
            self._starts[_key(request)] = tuple(own)
        return list(map(self._start, requests))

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
            number: r._replace(prefill=r.prefill + start, max_tokens=r.max_tokens - len(start))
            for number, (r, start) in enumerate(zip(requests, starts, strict=True))
            if not _is_whole(start, r)
        }
        rests = dict(zip(unfinished, self.engine.generate([*unfinished.values()]), strict=True))
        return [start + rests.get(number, ()) for number, start in enumerate(starts)]

    def _score(self, queries: Sequence[Query]) -> list[Scores]:
        return self.engine.score(queries)

    def clock(self) -> float:
        return self.engine.clock()


def _query(request: Request) -> Query:
    return Query(request.prompt, request.prefill + _proposed(request))


def _begins_alike(requests: Sequence[Request]) -> Search[bool]:
    """A few decoded tokens show cheaply whether a model writes anything like its drafts."""
    openings = [_proposed(request)[:_TRIAL_TOKENS] for request in requests[:_TRIAL_REQUESTS]]
    pairs = zip(requests, openings, strict=False)
    replies = yield [r._replace(max_tokens=len(opening), draft=()) for r, opening in pairs]
    return replies == openings
