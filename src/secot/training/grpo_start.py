"""What GRPO needs before its first step: the starting weights, and a plan for each problem.

Without a probe's plan, guidance needs a search for the hard problems (Qu et al. 2026). That takes
up to 128 rollouts a problem, so every rank searches a share, with an engine on its own GPU.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secot.decoding.driver import drive
from secot.decoding.resumable import resumably
from secot.engines.base import Engine, Request
from secot.engines.opening import open_engine
from secot.engines.settings import EngineSettings
from secot.files import Row, load_rows, stable_hash, write_rows
from secot.models.codec import Codec
from secot.reach.guidance import Guide
from secot.reach.plan import PLAN, fallback_steps, find_guidance, plan_row
from secot.records.checkpoint import Checkpoint
from secot.training import ranks
from secot.training.corpus import Coverage
from secot.training.grpo_problems import Problems
from secot.training.grpo_settings import GrpoSettings, rollout_length
from secot.training.lineage import begin_checkpoint, spells_out
from secot.training.validation import refuse_unsuited_validation

_CHUNK = 64


def prepare(problems: Problems, config: Any) -> Checkpoint:
    """Every rank calls this, and gets the checkpoint's record."""
    settings = problems.settings
    refuse_unsuited_validation(settings, problems.origin, problems.task)
    codec = Codec.load(settings.model_name_or_path, settings.trust_remote_code)
    ranks.on_first_rank(lambda: _save_start(problems, codec))
    pairs = problems.training()
    guides = [Guide(problems.task, problem, problems.trace_format, codec) for problem, _ in pairs]
    if settings.searches_for_hard_problems:
        ranks.on_every_rank(lambda: _search_share(settings, config, guides))

    def record() -> Checkpoint:
        plans = [row or plan_row(True, 0) for _, row in pairs]
        if settings.searches_for_hard_problems:
            for rank in range(ranks.world_size()):
                share = _search_file(settings, rank)
                plans[rank :: ranks.world_size()] = load_rows(share) if rank < len(plans) else []
        return _record(problems, config, guides, plans)

    return Checkpoint.of(ranks.on_first_rank(lambda: record().dump()))


def _save_start(problems: Problems, codec: Codec) -> None:
    settings = problems.settings
    known_tokens = None if problems.knows_task else len(codec.tokenizer)
    settings.start.save(settings.start_folder, problems.task, codec, known_tokens)


def _search_file(settings: GrpoSettings, rank: int) -> Path:
    alone = ranks.world_size() == 1
    return settings.work / ("search.jsonl" if alone else f"search-{rank}.jsonl")


def _search_share(settings: GrpoSettings, config: Any, guides: Sequence[Guide]) -> None:
    budget, place = config.max_completion_length, settings.guidance_place

    def work(engine: Engine, chunk: Sequence[Guide]) -> list[Row]:
        searches = []
        for guide in chunk:
            seed = stable_hash(settings.seed, guide.prompt)
            request = Request((), (), budget, guide.codec.stop_ids, config.temperature, seed)
            tries = settings.hard_rollouts, config.num_generations
            searches.append(find_guidance(guide, place, request, *tries))
        return [row for row, _ in drive(engine, searches)]

    if not (share := guides[ranks.rank() :: ranks.world_size()]):
        return
    options = {
        "engine": "vllm" if config.use_vllm and config.vllm_mode == "colocate" else "auto",
        "trust_remote_code": settings.trust_remote_code,
        **ranks.own_engine(),
    }
    if config.use_vllm and "shard_launcher" not in options:
        options["shard_launcher"] = "env"  # A process can start only one vLLM cleanly.
    file = _search_file(settings, ranks.rank())
    start = str(settings.start_folder)
    with ranks.outside_the_job(), open_engine(start, EngineSettings.of(options)) as engine:
        resumably(engine, share, work, file, _CHUNK, settings.save_minutes, "hard problems")


def _record(
    problems: Problems, config: Any, guides: Sequence[Guide], plans: list[Row]
) -> Checkpoint:
    settings, task = problems.settings, problems.task
    rows, coverage, longest_prompt = [], Coverage(task), 0
    for guide, plan in zip(guides, plans, strict=True):
        if not plan["in_reach"] and not plan.get("guidance_steps"):
            steps = fallback_steps(len(guide.steps), stable_hash(guide.prompt))
            plan = plan_row(False, steps, False)
        if settings.only_hard and plan["in_reach"]:
            continue
        coverage.add(guide.problem)
        rows.append({**plan, "problem": task.dump(guide.problem)})
        guided = settings.guidance != "none" and not plan["in_reach"]
        prompt, begun = guide.start(
            max(plan["curriculum"]) if guided else 0, settings.guidance_place
        )
        longest_prompt = max(longest_prompt, len(prompt) + len(guide.codec.encode(begun)))
    problems.require(len(rows), config.generation_batch_size // config.num_generations)
    write_rows(settings.work / PLAN, rows)
    hard = sum(not row["in_reach"] for row in rows)
    planned = problems.plan or settings.searches_for_hard_problems
    if planned:
        print(f"{hard:,} of {len(guides):,} problems are hard", file=sys.stderr)
    method = settings.name or ("grpo" if settings.guidance == "none" else settings.guidance)
    validation = problems.validation()
    checkpoint = begin_checkpoint(settings, method, problems.origin, coverage, validation)
    met = [*(guide.problem for guide in guides), *validation]
    return checkpoint.but(
        examples=len(rows),
        hard_problems=hard if planned else None,
        longest_rollout=rollout_length(settings, longest_prompt),
        spells_out=spells_out(checkpoint, task, met, guides[0].codec),
        validation_budget={"max_new_tokens": config.max_completion_length},
    )
