"""How much of a guess to feed the model. Nothing here reads a clock, or changes a reply.

Costs are in tokens. A step costs its tokens and a fixed price besides, for reading the weights and
for starting the operators. A guessed token that is accepted spares its row a place in a later step.
So it is fed if the chance that it and all before it are right is worth one token. The fewer the
rows, the smaller a chance will do.

The chances are counted as the engine works, for each token and length of match. A model that is
sure of a format's punctuation and unsure of its digits is thus fed as far as the next digit.
"""

from collections import Counter
from collections.abc import Sequence

from secot.engines.base import MOST_EXTRA, DraftRecord
from secot.engines.batches import PASS_TOKENS
from secot.engines.proposals import Guess
from secot.models.codec import Ids

STEP_ON_A_CPU, STEP_ON_A_GPU = 24, 256
"""The fixed price. SmolLM2-135M takes 1.2 ms of a core for a token, and 30 ms for a step."""
_ROW = 0.3
"""What a row costs in each step besides its token, to read its keys and values."""
_SHARE_OF_STEPS = 0.3
"""A batch ends with its slowest reply, so only some accepted tokens save a part of a step."""
_FIRST_CHANCES = (0.5, 0.75, 0.9, 0.97, 0.99)
"""Before anything is counted: after a match of under 2, 8, 32 and 128 tokens, and of more."""
_LEVEL_WEIGHT, _TOKEN_WEIGHT = 16, 2
"""How many trials those chances count for, and how many a level's counts for with each token."""


def _level(matched: int) -> int:
    return min(matched.bit_length() // 2, len(_FIRST_CHANCES) - 1)


class Speculation:
    def __init__(self, on_cpu: bool) -> None:
        self.record = DraftRecord()
        self._step = STEP_ON_A_CPU if on_cpu else STEP_ON_A_GPU
        self._spare = 0.0
        """Tokens that may yet be rejected: `MOST_EXTRA` of the work, and what drafts saved."""
        self._gain = 0.0
        """What an accepted token saves in this step."""
        self.share = 0
        """The most tokens to propose to a row in this step. All of them might be rejected."""
        self._tried: Counter[int | tuple[int, int]] = Counter()
        self._right: Counter[int | tuple[int, int]] = Counter()

    def begin_step(self, rows: int) -> None:
        self._gain = _ROW + _SHARE_OF_STEPS * self._step / rows
        self.note_needed(self._step)
        self.share = int(min(self._spare, PASS_TOKENS) / rows)

    def worth_feeding(self, guess: Guess) -> Ids:
        worth = 1 + self._gain
        for place, token in enumerate(guess.tokens):
            worth *= self._chance(_level(guess.matched + place), token)
            if worth < 1:
                return guess.tokens[:place]
        return guess.tokens

    def _chance(self, level: int, token: int) -> float:
        usual = self._share_right(level, _FIRST_CHANCES[level], _LEVEL_WEIGHT)
        return self._share_right((level, token), usual, _TOKEN_WEIGHT)

    def _share_right(self, kind: int | tuple[int, int], prior: float, weight: int) -> float:
        return (self._right[kind] + weight * prior) / (self._tried[kind] + weight)

    def note_needed(self, tokens: int) -> None:
        """Work that plain decoding does too."""
        self._spare += MOST_EXTRA * tokens

    def note_row(self, guess: Guess, unfed: int, proposed: int, gains: Sequence[Ids]) -> None:
        """`gains` are the tokens that each reply of the row took in this step."""
        furthest = max(
            gains, key=lambda gained: (len(gained), gained == guess.tokens[: len(gained)])
        )
        accepted = len(furthest) - 1
        self.record += DraftRecord(proposed, accepted)
        self.note_needed(unfed + accepted)
        self._spare += accepted * self._gain - (proposed - accepted)
        for place, (token, chosen) in enumerate(zip(guess.tokens, furthest, strict=False)):
            level = _level(guess.matched + place)
            for kind in (level, (level, token)):
                self._tried[kind] += 1
                self._right[kind] += token == chosen
