"""TRL's GRPOTrainer, on our prompts, our reward and our batches.

It also loads the reference model as we load the policy, seeds the rollouts, and saves a batch of
rollouts that later steps still need.
"""

from collections import defaultdict
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import set_seed
from trl import GRPOTrainer
from trl.trainer import grpo_trainer as stock

from secot.engines.base import Request
from secot.engines.transformers_engine import TransformersEngine
from secot.engines.vllm_engine import shut_down, vllm_defaults
from secot.errors import UserError
from secot.evaluation.room import solver_draft
from secot.files import load_rows, read_json, stable_hash
from secot.models.attention import is_packed, load_model, whole_models
from secot.models.batching import StockBatch, batch_of
from secot.models.checkpoints import vocabulary_size
from secot.models.codec import Codec, Ids
from secot.models.onednn import suits_onednn, use_onednn, with_own_modules
from secot.models.packing import Continuation, Family
from secot.reach.boundaries import begun_ids
from secot.reach.guidance import Guide
from secot.reach.plan import PLAN
from secot.training import ranks
from secot.training.grpo_problems import Problems
from secot.training.resuming import ResumingTrainer
from secot.training.saving import plain_name
from secot.training.sharding import compute_dtype, gathered, settle, shard_if_asked
from secot.training.weights import trainable_model

_SIGNAL = "had-signal"
"""A file that tells a resumed run that some group's rewards have differed."""


class GuidedGrpoTrainer(ResumingTrainer, GRPOTrainer):
    """A row's `prompt` is only a key, "problem guided"; the ids are made when they are needed."""

    def __init__(self, problems: Problems, config: Any) -> None:
        self.settings, self.problems = problems.settings, problems
        self.codec = Codec.load(str(self.settings.start_folder), self.settings.trust_remote_code)
        self.codec.chat.whole_traces = problems.origin.format is not None
        self.plans = load_rows(self.settings.work / PLAN)
        self.guide = lru_cache(maxsize=4096)(self._guide)
        self._drafts: dict[Ids, Ids] = {}
        """For each prompt of the rollouts that are about to be made."""
        self.had_signal = (self.settings.work / _SIGNAL).exists()
        copies = {"none": [0], "pope": [0, 1], "curriculum": [1]}[self.settings.guidance]
        keys = [
            f"{number} {guided}"
            for number, plan in enumerate(self.plans)
            for guided in ([0] if plan["in_reach"] else copies)
        ]
        # Under FSDP, TRL would load the reference model in float32, and spread it over all the
        # GPUs that each rank can see.
        with patch.object(stock, "create_model_from_path", self._reference_model):
            super().__init__(
                model=trainable_model(self.settings),
                reward_funcs=self.correct,
                args=config,
                train_dataset=Dataset.from_dict({"prompt": keys}),
                processing_class=self.codec.tokenizer,
            )
        settle(self, self.settings.keeps_frozen_narrow)

    def _reference_model(self, path: str, **_: Any) -> Any:
        model = load_model(path, compute_dtype(self.args), self.settings.trust_remote_code)
        shard_if_asked(self, model.requires_grad_(False))
        return model

    def _guide(self, number: int) -> Guide:
        task = self.problems.task
        return Guide(
            task, task.parse(self.plans[number]["problem"]), self.problems.trace_format, self.codec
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
            key: [*prompt, *begun_ids(self.codec, begun)]
            for key, (_, prompt, begun) in starts.items()
        }
        if self.settings.draft and not self.use_vllm:
            self._drafts = {
                tuple(ids[key]): self._draft(g, text) for key, (g, _, text) in starts.items()
            }
        return [ids[key] for key in prompts], None

    def _draft(self, guide: Guide, begun: str) -> Ids:
        """The solver's trace, after the guidance that the reply begins with."""
        whole = solver_draft(self.codec, guide.task, guide.problem, self.problems.trace_format)
        return whole[len(begun_ids(self.codec, begun)) :]

    def correct(self, prompts: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
        """The reward. It decodes the ids itself, since the trainer's text has lost tokens."""
        starts = {key: self._start(key) for key in set(prompts)}
        return [
            float(starts[key][0].solves(starts[key][2], tuple(ids)))
            for key, ids in zip(prompts, completion_ids, strict=True)
        ]

    def _generate_single_turn(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        generate = self._from_vllm if self.use_vllm else self._from_transformers
        rollouts = generate(prompt_ids, images, num_generations)
        ranks.wait()  # One rank's rollouts may take longer than a collective would wait.
        return rollouts

    def _from_vllm(self, prompt_ids: Any, images: Any, num_generations: int) -> Any:
        # TRL seeds vLLM by rank alone. This seed also depends on the user's, and on the step.
        # The ranks of one engine each sample for themselves, and must draw the same tokens.
        engine = self.accelerator.process_index // self.vllm_tensor_parallel_size
        seed = stable_hash(self.args.seed, self._step, engine)
        set_seed(seed % 2**32)
        if self.vllm_mode == "server":
            self.vllm_generation.generation_kwargs["seed"] = seed % 2**62
        return super()._generate_single_turn(prompt_ids, images, num_generations)

    def _from_transformers(self, prompt_ids: Any, *_: Any) -> Any:
        # A rollout's seed is its place in the whole batch, so the number of ranks changes nothing.
        rank = self.accelerator.process_index
        request = Request((), (), self.max_completion_length, self.codec.stop_ids, self.temperature)
        requests = [
            request._replace(
                prompt=ids,
                seed=stable_hash(self.args.seed, self._step, place),
                draft=self._drafts.get(ids, ()),
            )
            for place, ids in enumerate(map(tuple, prompt_ids), rank * len(prompt_ids))
        ]
        model = self._whole_model()
        model = model.get_base_model() if self.settings.use_peft else model
        with self.accelerator.autocast():
            replies = TransformersEngine(self._for_inference(model.eval())).generate(requests)
        model.train()
        return [list(ids) for ids in replies], None, None

    def _for_inference(self, model: Any) -> Any:
        """On a CPU, the rollouts soon repay a copy of the weights in oneDNN's layout."""
        dtype = compute_dtype(self.args)
        if self.settings.use_peft or not suits_onednn(model, dtype):
            return model
        return use_onednn(with_own_modules(model), dtype)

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
            model = trainable_model(self.settings)
        model.to(self.args.device)
        return model if self.args.bf16 or self.settings.keeps_frozen_narrow else model.float()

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

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        """TRL sorts rollouts by length, which would scatter a group over the passes of a step."""
        in_one_step = self.args.gradient_accumulation_steps % self.args.steps_per_generation == 0
        # These are worked out for each pass, so they depend on which rollouts meet in one.
        by_pass = self.loss_type == "bnpo" or self.top_entropy_quantile < 1
        if by_pass or not (in_one_step and is_packed(self.model)):
            return super()._prepare_inputs(generation_batch)
        permute = stock.permute_sequence_dict

        def by_prompt(rollouts: Any, by_length: Any) -> Any:
            _, groups = rollouts["prompt_ids"].cpu().unique(dim=0, return_inverse=True)
            return permute(rollouts, by_length[groups[by_length].argsort(stable=True)])

        with patch.object(stock, "permute_sequence_dict", by_prompt):
            return super()._prepare_inputs(generation_batch)

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: Any,
        attention_mask: Any,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[Any, Any, Any]:
        """The values that each row has alone. TRL pads on the left, which changes some models'."""
        results = []
        aux_losses: list[Any] = []
        size = batch_size or len(input_ids)
        for ids, mask in zip(input_ids.split(size), attention_mask.bool().split(size), strict=True):
            # The balance of experts counts every row's tokens.
            families, sources, places = _families(ids, mask, logits_to_keep, not compute_aux_loss)
            batch = batch_of(families, self.model, ids.device)
            with self.accelerator.autocast():
                found = batch.logprobs(
                    model, vocabulary_size(self.model.config), self.temperature, compute_entropy
                )
            if compute_aux_loss and isinstance(batch, StockBatch):
                aux_losses.append(batch.aux_loss)
            blank = found[0].new_zeros(len(ids) * logits_to_keep)
            results.append(
                [v if v is None else blank.index_copy(0, places, v[sources]) for v in found]
            )
        logprobs, entropies = zip(*results, strict=True)
        entropy = torch.cat(entropies).view(-1, logits_to_keep) if compute_entropy else None
        aux_loss = torch.stack(aux_losses).mean() if compute_aux_loss else None
        return torch.cat(logprobs).view(-1, logits_to_keep), entropy, aux_loss

    def _rollouts_file(self, checkpoint: str | Path) -> Path:
        return Path(checkpoint, f"rollouts-{self.accelerator.process_index}.pt")

    def _save_rng_state(self, output_dir: str) -> None:
        """Every rank calls this. Later steps may train on rollouts that older weights made."""
        super()._save_rng_state(output_dir)
        torch.save((self._step, self._buffered_inputs), self._rollouts_file(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and (file := self._rollouts_file(checkpoint)).exists():
            self._step, self._buffered_inputs = torch.load(file, self.args.device.type)

    def release(self) -> None:
        super().release()
        if self.use_vllm and self.vllm_mode == "colocate":
            shut_down(self.vllm_generation.llm)


def _families(ids: Any, mask: Any, width: int, merge: bool) -> tuple[list[Family], Any, Any]:
    """The rows as families. With `merge`, rows that are alike share one branch.

    Also returns, for each token of each row, which target it is, and where it goes in the
    flattened [rows, width] result.
    """
    groups: dict[Ids, dict[tuple[Ids, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (row, real) in enumerate(zip(ids.cpu().numpy(), mask.cpu().numpy(), strict=True)):
        # A rollout that is masked out whole keeps one token, which the loss then masks.
        completion = tuple(row[-width:][real[-width:]].tolist() or row[-width:][:1].tolist())
        prompt = tuple(row[:-width][real[:-width]].tolist())
        groups[prompt][completion, 0 if merge else number].append(number)
    families, sources, places, targets = [], [], [], 0
    for prompt, branches in groups.items():
        families.append(Family(prompt, [Continuation(completion) for completion, _ in branches]))
        for (completion, _), numbers in branches.items():
            columns = torch.arange(len(completion))
            sources += [targets + columns] * len(numbers)
            places += [number * width + columns for number in numbers]
            targets += len(completion)
    return families, torch.cat(sources).to(ids.device), torch.cat(places).to(ids.device)


def build(problems: Problems, config: Any) -> GuidedGrpoTrainer:
    if not (config.use_vllm and config.vllm_mode == "colocate"):
        return GuidedGrpoTrainer(problems, config)
    arguments = vllm_defaults() | problems.settings.vllm_args
    if config.vllm_max_model_length is None:
        # vLLM would want room for one sequence of the whole context, such as 131,072 tokens.
        record = read_json(problems.settings.work / "record.json")
        config.vllm_max_model_length = record.get("longest_rollout")
    from trl.generation import vllm_generation

    # TRL passes no arguments through to its LLM, which would take the checkpoint's defaults.
    start = vllm_generation.LLM
    with patch.object(vllm_generation, "LLM", lambda **own: start(**own | arguments)):
        return GuidedGrpoTrainer(problems, config)
