"""A sample's picture and the text around its first mistake, as `secot show` displays them."""

from typing import Any

from secot.records.evaluation import Sample
from secot.tasks.base import Picture, Task


def drawn(
    task: Task[Any], problem: Any, sample: Sample
) -> tuple[Picture | None, tuple[int, int] | None]:
    """The problem with the answer's path, and the column and row where the first mistake lies."""
    picture = task.picture(problem, task.find_answer(sample.completion) or "")
    wrong = sample.mistake.state if sample.mistake else None
    cells = enumerate(picture.rows if picture else ())
    places = ((x, y) for y, line in cells for x, (state, _) in enumerate(line) if state == wrong)
    return picture, next(places, None)


def excerpt(sample: Sample, context: int) -> tuple[str, str, str]:
    """The text before, in and after the first mistake, with a count of whatever is left out."""
    text, mistake = sample.completion, sample.mistake
    start, end = (mistake.start, min(mistake.end, mistake.start + context)) if mistake else (0, 0)
    before, after = text[:start], text[end:]
    if len(before) > context:
        before = f"[{len(before) - context:,} characters before]\n{before[-context:]}"
    if len(after) > context:
        after = f"{after[:context]}\n[{len(after) - context:,} characters more]"
    return before, text[start:end], after
