"""The benchmarks of searches that need a model: Tree of Thoughts, and Algorithm 2."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean

from secot.bench.evaluation import evaluated
from secot.bench.inputs import Exam, Inputs
from secot.bench.peers import search as peer
from secot.bench.peers.backends import Backend
from secot.bench.sides import our_side, peer_sides
from secot.bench.timing import Case, Outcome, rates_agree
from secot.decoding.bootstrap import Bootstrapper, BootstrapSettings
from secot.decoding.thoughts import ThoughtSettings
from secot.engines.base import Engine
from secot.search.tree import Branch
from secot.traces.format import THINK, TraceFormat

_BOOTSTRAP = BootstrapSettings()
_MARKERS = {"live": "1", "goal": "4"}


def _searcher(exam: Exam, backend: Backend, temperature: float, tokens: int) -> peer.Searcher:
    codec = exam.setup.codec
    line_break = "" if codec.joins_line_breaks else "\n"
    opening = codec.chat.reply(THINK)
    return peer.Searcher(backend, exam.chats, opening, line_break, temperature, tokens)


def _their_thoughts(exam: Exam, backend: Backend) -> Outcome:
    tot = exam.settings.tot
    searcher = _searcher(exam, backend, exam.settings.sampling_temperature, tot.step_tokens)
    texts = peer.tree_of_thoughts(
        searcher, tot.breadth, tot.proposals, tot.max_depth, exam.max_tokens
    )
    return Outcome(texts, fmean(exam.solves(n, text) for n, text in enumerate(texts)))


def _our_trees(exam: Exam, engine: Engine) -> Outcome:
    """A step is a success if its gold branch is ranked first."""
    setup = exam.setup
    trace_format = TraceFormat(direction=setup.trace_format.direction).resolve(setup.task)
    search = Bootstrapper(engine, setup.codec, setup.task, trace_format, _BOOTSTRAP, [], 0)
    return Outcome(search.trees(exam.problems), search.gold_places[1] / search.tally["steps"])


def _step(branch: Branch) -> peer.Step:
    return peer.Step(branch.action, branch.state, _MARKERS.get(branch.status, "2"))


def _golds(exam: Exam) -> list[peer.Path]:
    task, direction = exam.setup.task, exam.setup.trace_format.search_direction
    return [tuple(map(_step, task.gold(problem, direction))) for problem in exam.problems]


def _their_trees(exam: Exam, backend: Backend) -> Outcome:
    task, direction = exam.setup.task, exam.setup.trace_format.search_direction
    spaces, golds = [task.space(problem, direction) for problem in exam.problems], _golds(exam)

    def settle(node: peer.Node, step: peer.Step) -> peer.Step:
        space, path = spaces[node[0]], node[1]
        moves = space.moves(path[-1].state if path else space.root) if space else []
        legal = (_step(move) for move in moves if move.action == step.action)
        return next(legal, step._replace(marker="2"))

    searcher = _searcher(exam, backend, _BOOTSTRAP.temperature, _BOOTSTRAP.step_tokens)
    trees = peer.algorithm_2(searcher, golds, settle, _BOOTSTRAP.branches, _BOOTSTRAP.beam)
    gold_first = [
        branches[0] == gold[:depth]
        for steps, gold in zip(trees, golds, strict=True)
        for depth, branches in enumerate(steps, 1)
    ]
    return Outcome(trees, fmean(gold_first))


def search(inputs: Inputs) -> Iterator[Case]:
    if not (model := inputs.checkpoint("cot")):
        return
    exam = inputs.exam(model, inputs.size(8, 128))
    lengths = [len(gold) for gold in _golds(exam)]
    # The codec reads its whole vocabulary for this once, which belongs to loading.
    _ = exam.setup.codec.joins_line_breaks
    sides = our_side(exam, _our_trees), peer_sides(exam, _their_trees, judges=True)
    yield Case("Algorithm 2", exam.size, 4, *sides, partial(rates_agree, sum(lengths)), exam.facts)
    exam = exam.but(method="tot", tot=ThoughtSettings(value="judge", max_depth=max(lengths) + 2))
    sides = our_side(exam, evaluated), peer_sides(exam, _their_thoughts, judges=True)
    agree = partial(rates_agree, exam.size)
    yield Case("Tree of Thoughts", exam.size, 4, *sides, agree, exam.facts)
