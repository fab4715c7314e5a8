"""ProntoQA problems whose label takes deduction to find.

A problem is two chains of rules with the same shape, one ending in a property and the other in its
negation. The subject starts on one of them, and another individual on the other. Swapping the two
names flips the label and changes nothing else, so no count or position of words predicts it.
"""

from random import Random

from secot.files import Row
from secot.tasks.prontoqa.logic import Claim, plural

MAX_HOPS = 50

_KINDS = [
    f"{onset}{rhyme}pus"
    for rhyme in ("um", "om", "im", "er", "or", "el", "ar", "ul")
    for onset in ("b", "d", "f", "g", "j", "l", "n", "r", "t", "v", "w", "y", "z", "sh")
]
_PROPERTIES = "amber brisk calm dull eager faint glossy hollow icy keen loud mild odd pale".split()
_NAMES = "Ada Ben Cleo Dov Eli Fay Gus Ida Jun Kit".split()


def kinds_for(hops: int) -> list[str]:
    return _KINDS[: max(28, 2 * hops)]


def random_problem(hops: int, random: Random) -> Row:
    kinds = random.sample(kinds_for(hops), 2 * hops)
    asked, *others = random.sample(_PROPERTIES, len(_PROPERTIES))
    names = random.sample(_NAMES, 2)
    holds = random.random() < 0.5
    with_side_rule = [random.random() < 0.5 for _ in range(hops)]
    rules, facts = [], []
    for name, chain, sign in ((names[0], kinds[:hops], holds), (names[1], kinds[hops:], not holds)):
        facts.append(Claim(chain[0], True).about(name))
        links = [*(Claim(kind, True) for kind in chain[1:]), Claim(asked, False, sign)]
        for kind, link, side_rule in zip(chain, links, with_side_rule, strict=True):
            rules.append(_rule(kind, link, random))
            if side_rule:
                other = random.choice(others)
                # One sign per property keeps the theory consistent.
                rules.append(_rule(kind, Claim(other, False, others.index(other) % 2 == 0), random))
    random.shuffle(rules)
    random.shuffle(facts)
    claimed = random.random() < 0.5
    return {
        "question": " ".join(rules + facts),
        "query": f"True or false: {Claim(asked, False, claimed).about(names[0])}",
        "answer": str(claimed == holds),
    }


def _rule(kind: str, claim: Claim, random: Random) -> str:
    if lead := random.choice(("Every", "Each", "")):
        return claim.about(f"{lead} {kind}")
    word = plural(claim.word) if claim.is_kind else claim.word
    return f"{plural(kind).capitalize()} are {'' if claim.holds else 'not '}{word}."
