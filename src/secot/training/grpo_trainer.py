"""TRL's GRPOTrainer, on our prompts, our reward and our packed rows."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import set_seed
from trl import GRPOTrainer

from secot.decoding.driver import drive
from secot.errors import UserError
from secot.files import Journal, Row, load_rows, stable_hash, write_rows
from secot.models.attention import load_model
from secot.models.codec import Codec, Ids
from secot.models.engine import EngineSettings, Request
from secot.models.packing import Continuation, Family, Packing
from secot.models.transformers_engine import TransformersEngine
from secot.models.vllm_engine import vllm_defaults
from secot.reach.guidance import Guide
from secot.reach.plan import PLAN, fallback_steps, find_guidance, plan_row
from secot.training.corpus import Coverage
from secot.training.grpo import GrpoSettings, Problems
from secot.training.ranks import gathered
from secot.training.saving import plain_name
from secot.training.selection import record_coverage
from secot.training.weights import repair_rows, save_start, trainable_model, whole_models

_SIGNAL = "had-signal"
"""A file that tells a resumed run that some group's rewards have differed."""


def prepare(problems: Problems, config: Any) -> Row:
    settings, task = problems.settings, problems.task
    codec = Codec.load(settings.model_name_or_path, settings.trust_remote_code)
    model = load_model(settings.model_name_or_path, "auto", settings.trust_remote_code)
    repaired = [] if problems.base else repair_rows(model, codec, len(codec.tokenizer))
    save_start(settings.work / "start", model, codec, repaired)
    pairs = problems.training()
    guides = [Guide(task, problem, problems.form, codec) for problem, _ in pairs]
    plans = [row or plan_row(True, 0) for _, row in pairs]
    if not problems.plan and (settings.guidance != "none" or settings.only_hard):
        plans = _search_plans(settings, config, guides)
    rows, coverage = [], Coverage(task)
    for guide, plan in zip(guides, plans, strict=True):
        if not plan["in_reach"] and not plan.get("guidance_steps"):
            plan = plan_row(
                False, fallback_steps(len(guide.steps), stable_hash(guide.prompt)), False
            )
        if not (settings.only_hard and plan["in_reach"]):
            coverage.add(guide.problem)
            rows.append({**plan, "problem": task.dump(guide.problem)})
    groups = config.generation_batch_size // config.num_generations
    if len(rows) < groups:
        kind = "hard problems" if settings.only_hard else "problems"
        raise UserError(f"one step needs {groups} {kind}, and there are only {len(rows)}")
    write_rows(settings.work / PLAN, rows)
    hard = sum(not row["in_reach"] for row in rows)
    searched = problems.plan or settings.guidance != "none" or settings.only_hard
    if searched:
        print(f"{hard:,} of {len(pairs):,} problems are hard", file=sys.stderr)
    return {
        "method": settings.name or {"none": "grpo"}.get(settings.guidance, settings.guidance),
        "task": problems.name,
        "task_options": task.options.model_dump(mode="json"),
        **{key: problems.base.get(key) for key in ("format", "proposed", "from_scratch")},
        "augmentations": problems.base.get("augmentations", []),
        **record_coverage(settings, coverage, problems.validation()),
        "examples": len(rows),
        "hard_problems": hard if searched else None,
    }


def _search_plans(settings: GrpoSettings, config: Any, guides: Sequence[Guide]) -> list[Row]:
    options = EngineSettings(trust_remote_code=settings.trust_remote_code)
    engine = TransformersEngine.load(str(settings.work / "start"), options)
    budget, place = config.max_completion_length, settings.guidance_place

    def work(chunk: Sequence[Guide]) -> list[Row]:
        searches = []
        for guide in chunk:
            seed = stable_hash(settings.seed, guide.prompt)
            request = Request((), (), budget, guide.codec.stop_ids, config.temperature, seed)
            tries = settings.hard_rollouts, config.num_generations
            searches.append(find_guidance(guide, place, request, *tries))
        return [row for row, _ in drive(engine, searches)]

    return Journal(settings.work / "search.jsonl").complete(guides, work, 64, "hard problems")


class GuidedGrpoTrainer(GRPOTrainer):
    """A row's `prompt` is only a key, "problem guided"; the ids are made when they are needed."""

    def __init__(self, problems: Problems, config: Any) -> None:
        self.settings, self.problems = problems.settings, problems
        start = self.settings.work / "start"
        self.codec = Codec.load(str(start), self.settings.trust_remote_code)
        self.plans = load_rows(self.settings.work / PLAN)
        self.guide = lru_cache(maxsize=4096)(self._guide)
        self.had_signal = (self.settings.work / _SIGNAL).exists()
        copies = {"none": [0], "pope": [0, 1], "curriculum": [1]}[self.settings.guidance]
        keys = [
            f"{number} {guided}"
            for number, plan in enumerate(self.plans)
            for guided in ([0] if plan["in_reach"] else copies)
        ]
        super().__init__(
            model=trainable_model(start, self.settings),
            reward_funcs=self.correct,
            args=config,
            train_dataset=Dataset.from_dict({"prompt": keys}),
            processing_class=self.codec.tokenizer,
        )

    def _guide(self, number: int) -> Guide:
        task = self.problems.task
        return Guide(
            task, task.parse(self.plans[number]["problem"]), self.problems.form, self.codec
        )

    def _guidance_steps(self, key: str) -> int:
        number, guided = map(int, key.split())
        stages = self.plans[number]["curriculum"] if guided else [0]
        if self.settings.guidance != "curriculum":
            return stages[0]
        return stages[self.state.global_step * len(stages) // max(self.state.max_steps, 1)]

    def _start(self, key: str) -> tuple[Guide, Ids, str]:
        guide = self.guide(int(key.split()[0]))
        return guide, *guide.start(self._guidance_steps(key), self.settings.guidance_place)

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None]:
        starts = {key: self._start(key) for key in set(prompts)}
        ids = {
            key: [*prompt, *self.codec.encode(begun)] for key, (_, prompt, begun) in starts.items()
        }
        return [ids[key] for key in prompts], None

    def correct(self, prompts: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
        """The reward. It decodes the ids itself, since the trainer's text has lost tokens."""
        starts = {key: self._start(key) for key in set(prompts)}
        return [
            float(starts[key][0].solves(starts[key][2], tuple(ids)))
            for key, ids in zip(prompts, completion_ids, strict=True)
        ]

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        rank = self.accelerator.process_index
        if self.use_vllm:
            # TRL seeds vLLM by rank alone. This seed also depends on the user's, and on the step.
            seed = stable_hash(self.args.seed, self._step, rank)
            set_seed(seed % 2**32)
            if self.vllm_mode == "server":
                self.vllm_generation.generation_kwargs["seed"] = seed % 2**62
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        # A rollout's seed is its place in the whole batch, so the number of ranks changes nothing.
        request = Request((), (), self.max_completion_length, self.codec.stop_ids, self.temperature)
        requests = [
            request._replace(prompt=tuple(ids), seed=stable_hash(self.args.seed, self._step, place))
            for place, ids in enumerate(prompt_ids, rank * len(prompt_ids))
        ]
        model = self._whole_model()
        model = model.get_base_model() if self.settings.use_peft else model
        with self.accelerator.autocast():
            replies = TransformersEngine(model.eval()).generate(requests)
        model.train()
        return [list(ids) for ids in replies], None, None

    @torch.no_grad()
    def _whole_model(self) -> Any:
        """Ranks stop generating at different times, so none can wait for another's shards."""
        zero = self.accelerator.state.deepspeed_plugin
        if not self.is_fsdp_enabled and not (zero and zero.zero_stage == 3):
            return self.model
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                self.unsharded.get_parameter(plain_name(name)).copy_(gathered(parameter))
        return self.unsharded

    @cached_property
    def unsharded(self) -> Any:
        with whole_models():
            return trainable_model(self.settings.work / "start", self.settings).to(self.args.device)

    def _calculate_rewards(self, inputs: Any, prompts: list[str], *rest: Any) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, *rest)
        flags = torch.tensor([self._guidance_steps(k) > 0 for k in prompts], device=rewards.device)
        guided = self.accelerator.gather(flags)[:: self.num_generations]
        means = rewards.view(-1, self.num_generations).mean(1)
        for kind, groups in (("guided", means[guided]), ("unguided", means[~guided])):
            shares = {"reward": groups, "all_wrong": groups == 0, "all_right": groups == 1}
            for name, values in shares.items() if len(groups) else ():
                self._metrics["train"][f"{kind}/{name}"].append(values.float().mean().item())
        self._stop_without_signal(means)
        return rewards

    def _stop_without_signal(self, means: Any) -> None:
        if not self.had_signal and ((means > 0) & (means < 1)).any():
            self.had_signal = True
            (self.settings.work / _SIGNAL).touch()
        steps = self.state.global_step + 1
        patience = min(self.settings.no_signal_steps, self.state.max_steps)
        if patience and steps >= patience and not self.had_signal:
            cause = (
                "every rollout fails; try guidance: pope, or start from an SFT checkpoint"
                if means.max() == 0
                else "each problem is always solved or never; try others, or a higher temperature"
            )
            raise UserError(f"GRPO had no learning signal in {steps} steps: {cause}")

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        **_: Any,
    ) -> tuple[Any, Any, None]:
        """The stock values, with no padding and one pass over the prompt of each group."""
        results = []
        size = batch_size or len(input_ids)
        for ids, mask in zip(input_ids.split(size), attention_mask.bool().split(size), strict=True):
            packing, places = _pack(ids, mask, logits_to_keep)
            with self.accelerator.autocast():
                found = packing.logprobs(
                    model, self.model.config.vocab_size, self.temperature, compute_entropy
                )
            blank = found[0].new_zeros(len(ids) * logits_to_keep)
            results.append([v if v is None else blank.index_copy(0, places, v) for v in found])
        logprobs, entropies = zip(*results, strict=True)
        entropy = torch.cat(entropies).view(-1, logits_to_keep) if compute_entropy else None
        return torch.cat(logprobs).view(-1, logits_to_keep), entropy, None

    def create_model_card(self, *args: Any, **options: Any) -> None:
        """Checkpoints for resuming need none."""


def _pack(ids: Any, mask: Any, width: int) -> tuple[Packing, Any]:
    """The rows as families, and where each target goes in the flattened [rows, width] result."""
    groups: dict[Ids, list[tuple[int, Any]]] = defaultdict(list)
    for number, (row, real) in enumerate(zip(ids.cpu().numpy(), mask.cpu().numpy(), strict=True)):
        completion = row[-width:][real[-width:]]
        # A rollout that is masked out whole keeps one token, which the loss then masks.
        groups[tuple(row[:-width][real[:-width]])].append(
            (number, completion if len(completion) else row[-width:][:1])
        )
    families = [Family(p, [Continuation(c) for _, c in members]) for p, members in groups.items()]
    places = [n * width + torch.arange(len(c)) for members in groups.values() for n, c in members]
    return Packing(families, ids.device), torch.cat(places).to(ids.device)


def build(problems: Problems, config: Any) -> GuidedGrpoTrainer:
    if not (config.use_vllm and config.vllm_mode == "colocate"):
        return GuidedGrpoTrainer(problems, config)
    arguments = vllm_defaults() | problems.settings.vllm_args
    from trl.generation import vllm_generation

    # TRL passes no arguments through to its LLM, which would take the checkpoint's defaults.
    with patch.object(vllm_generation, "LLM", partial(vllm_generation.LLM, **arguments)):
        return GuidedGrpoTrainer(problems, config)
