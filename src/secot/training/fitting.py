"""The plan for SFT on one GPU: passes as large as the card allows, found by rehearsing them.

`secot check` and the trainer both ask here, so they agree. Without `plan_passes`, and for models
that are not plain, a pass has `per_device_train_batch_size` rows.
"""

from typing import Any

from secot.models.lean import is_plain
from secot.models.packing import Continuation, Family
from secot.planning import speed
from secot.planning.shape import GIB
from secot.training.costs import CUDA_BYTES, HEADROOM, Workload
from secot.training.passes import Plan, tokens_of
from secot.training.rehearsal import Step, rehearse
from secot.training.sft_settings import SftSettings


def cautious_plan(settings: SftSettings) -> Plan:
    return Plan(settings.tokens_per_pass, settings.trainer_value("per_device_train_batch_size"))


def plan_passes(workload: Workload, config: Any, heaviest: Family) -> Plan:
    """Activations are recomputed only if the heaviest row would not fit alone without that."""
    settings = workload.settings
    assert isinstance(settings, SftSettings)
    if not (workload.may_be_lean and is_plain(config)):
        return cautious_plan(settings)
    least = tokens_of(heaviest)
    most = max(least, settings.tokens_per_pass or least * workload.batches.per_device)
    room = (1 - HEADROOM) * workload.hardware.card.gib * GIB - CUDA_BYTES

    def peak(plan: Plan, tokens: int) -> int:
        rows = rows_of_size(heaviest, tokens)
        return rehearse(Step(settings, config, rows, True, None, workload.new_rows, plan=plan)).peak

    asked = settings.trainer_value("gradient_checkpointing")
    for recompute in (False, True) if asked is None else (asked,):
        plan = Plan(lean=True, recompute=recompute, compiled=_compiles(settings, workload))
        if (high := peak(plan, most)) <= room:
            return plan._replace(tokens=settings.tokens_per_pass or most)
        if settings.tokens_per_pass or most == least:
            continue
        if (low := peak(plan, least)) <= room:
            # The peak is convex in the tokens, so it never lies above this line.
            return plan._replace(tokens=least + int((most - least) * (room - low) / (high - low)))
    return plan._replace(tokens=settings.tokens_per_pass or least)


def rows_of_size(row: Family, tokens: int) -> list[Family]:
    """Copies of a row, and a shorter one for what is left."""
    copies, left = divmod(tokens, tokens_of(row))
    return [row] * copies + ([Family([0], [Continuation([0] * left)])] if left else [])


def _compiles(settings: SftSettings, workload: Workload) -> bool:
    if settings.compile_blocks is not None:
        return settings.compile_blocks
    has_dropout = settings.use_peft and settings.lora_dropout
    return (
        not has_dropout and workload.steps * workload.step_seconds > speed.WORTH_COMPILING_SECONDS
    )
