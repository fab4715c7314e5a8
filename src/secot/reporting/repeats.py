"""Whether two evaluations are the same experiment under other seeds.

Records of version 1 know less than later ones, so a fact counts only where both records have it.
"""

from secot.files import Row
from secot.records.checkpoint import Training
from secot.records.evaluation import Procedure, Summary
from secot.records.rounds import Rounds
from secot.training.grpo_settings import GrpoSettings
from secot.training.sft_settings import SftSettings

_SIZES_MET = ("training_range", "taught_range", "round")
"""These follow from the data that a seed draws, or from where its validation stops it."""


def are_repeats(one: Summary, other: Summary) -> bool:
    first, second = _experiment(one), _experiment(other)
    shared = first.keys() & second.keys()
    is_alike = all(first[key] == second[key] for key in shared)
    if "recipe" not in shared:  # Nothing else says that the models had data of the same sizes.
        is_alike &= one.origin.training_range == other.origin.training_range
    return is_alike and _seeds(one.procedure) != _seeds(other.procedure)


def are_self_trained_repeats(one: Summary, other: Summary, run: Rounds, other_run: Rounds) -> bool:
    """Each seed may choose another round, or even its start, so its model's lineage cannot tell."""
    first, second = _experiment(one), _experiment(other)
    lineage = {"origin", "model", "first model", "recipe"}
    if not (one.origin.round and other.origin.round):
        lineage |= {"last stage", *(key for key in first if key.startswith("option "))}
    is_alike = all(first[key] == second[key] for key in (first.keys() & second.keys()) - lineage)
    return is_alike and run.recipe == other_run.recipe and run.seed != other_run.seed


def _experiment(summary: Summary) -> Row:
    origin, procedure = summary.origin, summary.procedure
    decoding, checkpoint = procedure.decoding, procedure.checkpoint
    facts: Row = {
        "origin": origin.model_dump(exclude={"task_options", *_SIZES_MET}),
        **{f"option {key}": value for key, value in origin.task_options.items()},
        "metric": procedure.metric,
        "model": None if checkpoint else procedure.model,
        "sampling": decoding and (decoding.temperature, decoding.shots, decoding.chat_args),
    }
    known_since_version_2 = {
        # Seeds may have tokenizers of their own, so only the budget that was asked for counts.
        "budget": procedure.budget and procedure.budget.asked,
        "examples": decoding and decoding.shots_format,
        "search": decoding and decoding.search,
        "first model": checkpoint and checkpoint.first_model,
        "recipe": checkpoint and checkpoint.recipe,
        "last stage": procedure.training and _recipe(procedure.training),
    }
    if not procedure.budget:
        facts["largest budget"] = procedure.max_new_tokens
    return facts | {key: value for key, value in known_since_version_2.items() if value}


def _recipe(training: Training) -> Row:
    return (
        (SftSettings if training.command == "sft" else GrpoSettings).of(training.settings).recipe()
    )


def _seeds(procedure: Procedure) -> tuple[object, int | None]:
    """Greedy decoding without worked examples ignores its seed."""
    decoding, checkpoint = procedure.decoding, procedure.checkpoint
    is_random = decoding and (decoding.temperature != 0 or decoding.shots)
    return (
        checkpoint.seed if checkpoint else procedure.model_hash,
        procedure.seed if is_random else None,
    )
