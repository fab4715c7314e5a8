"""Where steps of guidance end, in the tokens of a reply that goes on after them.

A tokenizer may join a step's last character with the line break that follows, as Qwen's does:

    a step alone:      ... [ SEP 3 ]
    within a reply:    ... [ SEP 3 ]⏎ Step

A model all but never writes the first. Scoring it would add nats that no rollout has to pay, and
rollouts that began with it would go on from text unlike any that the model knows.
"""

from bisect import bisect_left
from collections.abc import Sequence

from secot.models.codec import Codec, Ids
from secot.reach.guidance import Guide


def tokens_covering(codec: Codec, ids: Ids, characters: int) -> Ids:
    """The shortest start of `ids` that spells so many characters."""
    lengths = range(len(ids))
    return ids[: bisect_left(lengths, characters, key=lambda n: len(codec.decode(ids[:n])))]


def guidance_ids(guide: Guide, steps: Sequence[str]) -> Ids:
    """The start of a reply, up to the token in which these steps end."""
    return begun_ids(guide.codec, guide.as_reply(steps))


def begun_ids(codec: Codec, text: str) -> Ids:
    """Of a reply that begins with `text`, and goes on in a new line."""
    alone, followed = codec.encode_all([text, text + "\n"])
    if followed[: len(alone)] == alone:
        return alone
    return tokens_covering(codec, followed, len(codec.decode(alone)))
