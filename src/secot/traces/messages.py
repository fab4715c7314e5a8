"""The text of a reply, as chat servers and other people's files give it."""

from typing import Any

from secot.errors import UserError
from secot.files import Row
from secot.traces.format import END_THINK, THINK


def message_text(message: Row) -> str | None:
    """Reasoning that a server has taken out of the reply goes back between its tags."""
    content = message.get("content")
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        content = "".join(str(part.get("text", "")) for part in parts)
    content = content if isinstance(content, str) else None
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if not (reasoning and isinstance(reasoning, str)):
        return content
    return THINK + reasoning.strip("\n") + END_THINK + (content or "").lstrip("\n")


def saved_answer(row: Row, where: str) -> tuple[Any, str, bool]:
    """A row of an answers file: its problem, its text, and whether that was cut off."""
    for key in ("problem", "completion"):
        if key not in row:
            raise UserError(f"{where}: the row lacks the key {key!r}")
    text = row["completion"]
    if isinstance(text, list) and text and isinstance(text[-1], dict):
        if (role := text[-1].get("role", "assistant")) != "assistant":
            raise UserError(f"{where}: the completion's last message is from {role!r:.20}")
        text = message_text(text[-1])
    if not isinstance(text, str):
        raise UserError(f"{where}: completion must be a string or a list of messages")
    cut_off = row.get("failure") == "cut off" or row.get("finish_reason") == "length"
    return row["problem"], text, cut_off
