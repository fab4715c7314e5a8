"""How a batch of examples goes through a model in training: packed, or as stock rows.

A stock batch gives each branch a row of its own, after a copy of its prompt. Padding stands on the
right, where no causal model can see it. On the left it would shift learned positions, and feed
recurrent layers.

    ids:      p1 p2 a1 a2      targets:  -  a1 a2 -
              p1 p2 b1 .                 -  b1 -  -
"""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from secot.errors import UserError
from secot.models.architectures import FUSED_HEAD, has_router, is_among
from secot.models.attention import is_packed
from secot.models.packing import IGNORED, SMALL_VOCABULARY, Family, Packing


def last_logits(model: Any, count: int) -> dict[str, int]:
    """The argument that spares a model the logits of earlier places, if it takes one."""
    takes = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    return {"logits_to_keep": count} if takes else {}


class StockBatch:
    """It has the members of `Packing`, and runs the model as transformers wrote it."""

    def __init__(self, families: Sequence[Family], model: Any, device: Any = "cpu") -> None:
        if any(family.gaps for family in families):
            raise UserError(
                f"position_gaps needs packed rows, which this {model.config.model_type} model "
                "cannot take; leave it out"
            )
        rows = [
            (np.concatenate([family.prompt, branch.ids]), len(family.prompt) + branch.given)
            for family in families
            for branch in family.branches
        ]
        # A row without targets only keeps a rank in step. Experts must not balance on its tokens.
        rows = [(ids, first) for ids, first in rows if first < len(ids)] or rows[:1]
        width = max(len(ids) for ids, _ in rows)
        self.ids = torch.zeros(len(rows), width, dtype=torch.long)
        self.mask, self.targets = torch.zeros_like(self.ids), torch.full_like(self.ids, IGNORED)
        for row, (ids, first) in enumerate(rows):
            self.ids[row, : len(ids)] = torch.from_numpy(ids)
            self.mask[row, : len(ids)] = 1
            self.targets[row, first - 1 : len(ids) - 1] = self.ids[row, first : len(ids)]
        self.places = (self.targets.flatten() != IGNORED).nonzero()[:, 0]

        model = model.get_base_model() if hasattr(model, "peft_config") else model
        self._kept = width - min(first for _, first in rows) + 1
        self._last_logits = last_logits(model, self._kept)
        self._fuses = is_among(model.config, FUSED_HEAD)
        self._config, self._routes = model.config.get_text_config(), has_router(model.config)
        self.aux_loss = torch.zeros(())
        """The experts' load-balancing loss in the last call of `logprobs`, as TRL has it."""
        self.to(device)

    def to(self, device: Any, **_: Any) -> Self:
        for name in ("ids", "mask", "targets", "places", "aux_loss"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def logprobs(
        self, model: Any, vocabulary: int, temperature: float = 1, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Of every target in order, for a model inside a TRL trainer; and its entropy, if asked."""
        inputs = {"input_ids": self.ids, "attention_mask": self.mask, "use_cache": False}
        inputs |= {"output_router_logits": True} if self._routes else {}
        if self._fuses and vocabulary > SMALL_VOCABULARY:
            # TRL's head works in chunks, and already knows the trainer's temperature.
            fused = model(**inputs, fused_lm_head=True, shift_labels=self.targets)
            self._keep_aux_loss(fused.aux_loss)
            spread = fused.entropy.flatten()[self.places] if entropy else None
            return fused.log_probs.flatten()[self.places], spread
        output = model(**inputs, **self._last_logits)
        self._keep_aux_loss(self._load_balancing_loss(output))
        targets = self.targets[:, -self._kept :]
        wanted = targets != IGNORED
        logits = output.logits[:, -self._kept :][wanted].float()
        logits = logits if temperature == 1 else logits / temperature
        spread = torch.special.entr(logits.detach().softmax(-1)).sum(-1) if entropy else None
        return -cross_entropy(logits, targets[wanted], reduction="none"), spread

    def _load_balancing_loss(self, output: Any) -> Any:
        """TRL takes Mixtral's for every family."""
        from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

        if not (router_logits := getattr(output, "router_logits", None)):
            return None
        experts, chosen = router_logits[0].shape[-1], self._config.num_experts_per_tok
        return load_balancing_loss_func(router_logits, experts, chosen, self.mask)

    def _keep_aux_loss(self, loss: Tensor | None) -> None:
        if loss is not None:
            self.aux_loss = loss if len(self.places) else loss * 0


def batch_of(families: Sequence[Family], model: Any, device: Any = "cpu") -> Any:
    """A `Packing` or a `StockBatch`, as was decided when the model was loaded."""
    return Packing(families, device) if is_packed(model) else StockBatch(families, model, device)


def weighted_aux_loss(batch: Packing | StockBatch, trainer: Any) -> Any:
    """What a stock `SFTTrainer` adds to a micro-batch's loss for the balance of its experts."""
    if not (trainer.aux_loss_enabled and isinstance(batch, StockBatch)):
        return 0
    weight = trainer.router_aux_loss_coef / trainer.current_gradient_accumulation_steps
    return weight * batch.aux_loss
