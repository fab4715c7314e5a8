"""Each method in words, and in a few lines of what it really wrote."""

from collections.abc import Sequence

from secot.records.evaluation import Sample
from secot.reporting.blocks import Example, Examples
from secot.reporting.comparison import Comparison, counted
from secot.reporting.results import Method
from secot.reporting.viewer import grid_of, statement
from secot.traces.format import DEAD, LIVE, STEP_END, TERMINAL

_TRACES = {
    "direct": "Writes the answer at once.",
    "cot": "Chain of thought: writes the steps of one solution, then the answer.",
    "se-cot": "Writes a whole search as one text, dead ends included, then the answer.",
    "se-cot-tree": "Tree mode: expands one state per call, while a program keeps the queue.",
}
_MARKERS = {
    LIVE: "ends a move",
    DEAD: "marks a dead end",
    STEP_END: "ends a step",
    TERMINAL: "marks the goal",
}
_FIRST_LINES, _LAST_LINES, _LINE_CHARS = 10, 3, 160


def description(method: Method) -> str:
    origin, procedure = method.summary.origin, method.summary.procedure
    if learned := origin.format:
        sentences = [_TRACES[learned.trace]]
        if learned.searches:
            order = "depth first" if learned.depth_first else "breadth first"
            start = "back from the goal" if learned.direction == "backward" else "from the start"
            width = (
                f", keeping {learned.search_width} states a step" if learned.search_width else ""
            )
            sentences.append(f"It searches {order}, {start}{width}.")
        if origin.proposed:
            sentences.append("A model proposed the branches that it learned from.")
    elif origin.traces and not origin.round:
        sentences = [f"Writes traces of the user's own: {origin.traces}."]
    elif procedure.checkpoint:
        sentences = ["Trained, but on none of secot's trace formats."]
    else:
        sentences = ["A model that secot did not train." if procedure.model else "Saved answers."]
    if origin.round:
        rounds = counted(origin.round, "round")
        sentences.append(f"It has had {rounds} of self-training on its own accepted answers.")
    if procedure.training and procedure.training.command == "grpo":
        sentences.append("Its last training was GRPO: reinforcement learning on its own answers.")
    if procedure.decoding and procedure.decoding.shots:
        sentences.append(f"Its prompt has {counted(procedure.decoding.shots, 'worked example')}.")
    return " ".join(sentences)


def model_name(method: Method) -> str | None:
    """What the model began as or, where that is not on record, its folder."""
    procedure = method.summary.procedure
    if method.summary.origin.from_scratch:
        return "from scratch"
    checkpoint = procedure.checkpoint
    began_as = (checkpoint.first_model or checkpoint.base_model) if checkpoint else None
    return began_as or procedure.model


def model_line(method: Method) -> str:
    """The size of the model and of its training, to stand beside its scores."""
    checkpoint, training = method.summary.procedure.checkpoint, method.summary.procedure.training
    facts = [model_name(method) or "model unknown"]
    if training:
        millions = training.course.parameters / 1e6
        size = (
            f"{millions / 1000:.3g}B"
            if millions >= 999.5
            else f"{millions:.{2 if millions < 10 else 3}g}M"
        )
        facts[0] = f"{size} parameters, {facts[0]}"
    if checkpoint and checkpoint.examples:
        facts.append(counted(checkpoint.examples, "example"))
    if checkpoint:
        facts.append(counted(checkpoint.step, "step"))
    facts.append(counted(method.trained_models, "seed"))
    if len(method.results) > method.trained_models:
        facts.append(counted(len(method.results), "sampling"))
    return ", ".join(facts)


def _excerpt(completion: str) -> str:
    lines = [
        line if len(line) <= _LINE_CHARS else line[:_LINE_CHARS] + " …"
        for line in completion.strip().split("\n")
    ]
    if (left_out := len(lines) - _FIRST_LINES - _LAST_LINES) > 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"… {left_out:,} more lines …"]
    return "\n".join(lines)


def examples(comparison: Comparison, samples: Sequence[Sample]) -> Examples:
    """`samples` has each method's answer to one problem."""
    shown = [
        Example(
            method.label,
            description(method),
            _excerpt(sample.completion),
            "correct" if sample.correct else f"failed: {sample.failure}",
        )
        for method, sample in zip(comparison.methods, samples, strict=True)
    ]
    used = [marker for marker in _MARKERS if any(marker in s.completion for s in samples)]
    note = "; ".join(f"{marker} {_MARKERS[marker]}" for marker in used)
    problem, grid = statement(comparison.task, samples[0]), grid_of(comparison.task, samples[0])
    return Examples("The methods, on one problem", problem, grid, shown, note and f"{note}.")
