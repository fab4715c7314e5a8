"""ProntoQA problems whose label takes deduction, and whose proof takes search.

    Ada - bumpus - dumpus < fumpus - icy          Ben - jumpus - lumpus < numpus - not icy
                            gumpus - loud                                 rumpus - not calm

Each individual starts a chain of rules. The chain forks once, into branches of the same length, and
only their last rules tell which one settles the query. The two chains have the same shape and end
in opposite claims. Swapping the two names flips the label and changes nothing else, so no count or
position of words predicts it.
"""

from collections.abc import Sequence
from random import Random

from secot.files import Row
from secot.tasks.prontoqa.logic import Claim, plural

MAX_HOPS = 50
KINDS_PER_HOP = 4
"""Two chains, of two branches each."""

KINDS = [
    f"{onset}{rhyme}pus"
    for rhyme in "um om im er or el ar ul am em ir ur al il ol".split()
    for onset in ("b", "d", "f", "g", "j", "l", "n", "r", "t", "v", "w", "y", "z", "sh")
]
PROPERTIES = "amber brisk calm dull eager faint glossy hollow icy keen loud mild odd pale".split()
NAMES = "Ada Ben Cleo Dov Eli Fay Gus Ida Jun Kit".split()


def random_problem(
    hops: int, random: Random, kinds: int = 0, denials: float = 0.5, distractors: int = 0
) -> Row:
    """Its kinds are among the first `kinds` of `KINDS`, or as many more as its hops need.

    `denials` is the chance that the query says "not". The label is even at any value. Half the
    problems also get up to `distractors` rules about kinds that no individual has.
    """
    needed = KINDS_PER_HOP * hops
    pool = KINDS[: max(kinds, needed)]
    unused = random.sample(pool, needed)
    spare = [kind for kind in pool if kind not in unused]
    asked, *others = random.sample(PROPERTIES, 3)
    names = random.sample(NAMES, 2)
    holds = random.random() < 0.5
    before_fork = random.randint(1, hops)
    rules, facts = [], []
    for name, sign, other in zip(names, (holds, not holds), others, strict=True):
        trunk = [unused.pop() for _ in range(before_fork)]
        facts.append(Claim(trunk[0], True).about(name))
        right, wrong = ([unused.pop() for _ in range(hops - before_fork)] for _ in range(2))
        rules += _chain([*trunk, *right], Claim(asked, False, sign), random)
        rules += _chain([trunk[-1], *wrong], Claim(other, False, random.random() < 0.5), random)
    if distractors and spare and random.random() < 0.5:
        apart = random.sample(spare, random.randint(1, min(distractors, len(spare))))
        rules += _chain(apart, Claim(others[0], False), random)
    random.shuffle(rules)
    random.shuffle(facts)
    claimed = random.random() >= denials
    return {
        "question": " ".join(rules + facts),
        "query": f"True or false: {Claim(asked, False, claimed).about(names[0])}",
        "answer": str(claimed == holds),
    }


def _chain(kinds: Sequence[str], end: Claim, random: Random) -> list[str]:
    links = [*(Claim(kind, True) for kind in kinds[1:]), end]
    return [_rule(kind, link, random) for kind, link in zip(kinds, links, strict=True)]


def _rule(kind: str, claim: Claim, random: Random) -> str:
    if lead := random.choice(("Every", "Each", "")):
        return claim.about(f"{lead} {kind}")
    word = plural(claim.word) if claim.is_kind else claim.word
    return f"{plural(kind).capitalize()} are {'' if claim.holds else 'not '}{word}."
