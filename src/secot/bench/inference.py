"""The benchmarks of evaluation, of searches that need a model, and of the probe."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from statistics import fmean
from typing import Any

from secot.bench import peers
from secot.bench.inputs import KNOWN, Inputs
from secot.bench.timing import Case, Side
from secot.decoding.bootstrap import Bootstrapper, BootstrapSettings
from secot.decoding.driver import Search, drive, together
from secot.engines.base import Engine, Query
from secot.engines.settings import EngineSettings
from secot.engines.transformers_engine import TransformersEngine
from secot.engines.vllm_engine import VllmEngine, vllm_defaults
from secot.evaluation.run import EvalSettings, Evaluator
from secot.evaluation.setup import Setup
from secot.reach.guidance import Guide
from secot.reach.rollouts import Walker
from secot.tasks import grade
from secot.traces.format import TraceFormat

HAS_VLLM = importlib.util.find_spec("vllm") is not None
_SIZES = (KNOWN // 10, KNOWN)
_ROLLOUTS, _TEMPERATURE = 32, 0.8
# Several engines share one GPU here.
_SHARE = {"gpu_memory_utilization": 0.2} if peers.ON_GPU else {"kv_cache_memory_bytes": 2**29}


@cache
def _vllm(model: str) -> VllmEngine:
    return VllmEngine(model, EngineSettings(vllm_args=_SHARE))


def _cold(model: str, name: str) -> Engine:
    """An engine that remembers no prompt."""
    if name == "transformers":
        return TransformersEngine.load(model, EngineSettings())
    _vllm(model).llm.reset_prefix_cache()
    return _vllm(model)


def _side(model: str, work: Callable[[Engine], Any], engine: str | None = None) -> Side:
    name = engine or ("vllm" if peers.ON_GPU and HAS_VLLM else "transformers")
    return lambda: partial(work, _cold(model, name))


def _on_each_engine(model: str, label: str, work: Callable[[Engine], Any]) -> dict[str, Side]:
    names = ["transformers", *["vllm"] * HAS_VLLM]
    return {f"{label}, on our {name} engine": _side(model, work, name) for name in names}


def _subject(inputs: Inputs, model: str, size: int, **options: Any) -> tuple[EvalSettings, Setup]:
    values = {"model": model, "problems": inputs.known, "count": size, "out": inputs.folder}
    settings = EvalSettings.of(values | options)
    return settings, Setup.of(settings, None, 0)


def _texts(settings: EvalSettings, setup: Setup, engine: Engine, each: int) -> list[str]:
    evaluator, items = Evaluator(settings, setup, engine.context), setup.items
    batches = (items[at : at + each] for at in range(0, len(items), each))
    return [row["completion"] for batch in batches for row in evaluator.rows(engine, batch)]


def _graded(generate: peers.Generate, setup: Setup) -> list[str]:
    texts = generate([setup.task.prompt(item.problem) for item in setup.items])
    for item, text in zip(setup.items, texts, strict=True):
        grade(setup.task, item.problem, text)
    return texts


def evaluation(inputs: Inputs) -> Iterator[Case]:
    model, budget = inputs.model or inputs.trained("se-cot"), 8192 if inputs.model else 600
    scripts = {
        f"transformers, batches of {n}": peers.transformers_greedy(model, budget, n)
        for n in (16, 128)
    }
    for ngram in (False, True) * HAS_VLLM:
        script = peers.vllm_greedy(model, budget, ngram, vllm_defaults() | _SHARE)
        scripts["vLLM" + " with n-gram speculation" * ngram] = script
    for size in _SIZES:
        problems = inputs.problems or inputs.known
        settings, setup = _subject(inputs, model, size, problems=problems, max_new_tokens=budget)
        sides: dict[str, Side] = {
            name: partial(partial, _graded, s, setup) for name, s in scripts.items()
        }
        ours = _side(model, partial(_texts, settings, setup, each=size))
        facts = {"pretrained": inputs.is_pretrained(model)}
        yield Case("greedy se-cot", size, 4 if peers.ON_GPU else 3, ours, sides, facts=facts)
    poor = inputs.trained("se-cot", steps=20)
    for size in _SIZES:
        drafting, plain = (
            _side(
                poor,
                partial(
                    _texts,
                    *_subject(inputs, poor, size, max_new_tokens=300, draft=draft),
                    each=size,
                ),
            )
            for draft in (True, False)
        )
        yield Case(
            "a model that is always wrong", size, 0.91, drafting, {"secot without drafts": plain}
        )


def _trees(setup: Setup, engine: Engine, each: int) -> list[Any]:
    trace_format = TraceFormat(direction="forward").resolve(setup.task)
    search = Bootstrapper(engine, setup.codec, setup.task, trace_format, BootstrapSettings(), [], 0)
    problems = [item.problem for item in setup.items]
    return [
        tree.path
        for at in range(0, len(problems), each)
        for tree in search.trees(problems[at : at + each])
    ]


def search(inputs: Inputs) -> Iterator[Case]:
    chain, tree = inputs.trained("cot"), inputs.trained("se-cot-tree")
    for size in _SIZES:
        works = {
            "Algorithm 2": (chain, partial(_trees, _subject(inputs, chain, size)[1])),
            "Tree of Thoughts": (
                chain,
                partial(_texts, *_subject(inputs, chain, size, method="tot")),
            ),
            "tree decoding": (tree, partial(_texts, *_subject(inputs, tree, size))),
        }
        for case, (model, work) in works.items():
            loops = _on_each_engine(model, "a loop over problems", partial(work, each=1))
            yield Case(case, size, 4, _side(model, partial(work, each=size)), loops)


def _nats(guide: Guide, given: int) -> Search[float]:
    """I_eff of the guidance that a stage lacks."""
    begun, whole = (guide.codec.encode(guide.text(n)) for n in (given, len(guide.steps)))
    [scores] = yield [Query(guide.prompt + begun, whole[len(begun) :], _TEMPERATURE)]
    return -sum(scores.logprobs)


def _walkers(setup: Setup) -> list[Walker]:
    guides = (
        Guide(setup.task, item.problem, setup.trace_format, setup.codec) for item in setup.items
    )
    return [Walker(guide, 0, 200, None) for guide in guides]


def _all_stages(setup: Setup, engine: Engine) -> tuple[float, float]:
    """The mean I_eff of the whole guidance, and the mean hit rate over all stages."""
    parts: list[list[Search[Any]]] = [
        [_nats(w.guide, 0), w.curriculum(_ROLLOUTS, _TEMPERATURE, n)]
        for n, w in enumerate(_walkers(setup))
    ]
    found = [result for result, _ in drive(engine, [together(part) for part in parts])]
    return fmean(nats for nats, _ in found), fmean(
        s["hit"]["rate"] for _, stages in found for s in stages
    )


def _stage_by_stage(setup: Setup, engine: Engine) -> tuple[float, float]:
    walkers, found = _walkers(setup), list[Sequence[Any]]()
    for given in range(max(len(walker.guide.steps) for walker in walkers) + 1):
        due = [(n, w) for n, w in enumerate(walkers) if given <= len(w.guide.steps)]
        parts: list[list[Search[Any]]] = [
            [_nats(w.guide, given), w.stage(given, _ROLLOUTS, _TEMPERATURE, n)] for n, w in due
        ]
        found += [result for result, _ in drive(engine, [together(part) for part in parts])]
    return fmean(nats for nats, _ in found[: len(walkers)]), fmean(
        s["hit"]["rate"] for _, s in found
    )


def probe(inputs: Inputs) -> Iterator[Case]:
    model = inputs.trained("cot")

    def agree(ours: Sequence[float], theirs: Sequence[float]) -> bool:
        return abs(ours[0] - theirs[0]) < 1e-3 and abs(ours[1] - theirs[1]) < 0.05

    for size in (KNOWN // 20, KNOWN // 2):
        setup = _subject(inputs, model, size)[1]
        stages = _on_each_engine(model, "a call per stage", partial(_stage_by_stage, setup))
        yield Case("all stages", size, 4, _side(model, partial(_all_stages, setup)), stages, agree)
