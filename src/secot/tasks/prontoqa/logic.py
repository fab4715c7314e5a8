"""ProntoQA's sentences as logic, and deduction over them as a search space.

As in the paper's Appendix B.2.2, a proof alternates between facts and rules, one to a step:
"Sam is a cat.", "Cats are felines.", "Sam is a feline.", ..., "The answer is true."
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from secot.search.tree import Branch

MAX_SENTENCES = 2_000
_WORDS = r"[\w' -]{1,80}"
_BEYOND_US = re.compile(r" (?:and|or|nor|that|which|if|not not) |^(?:Some|Most|Many|Not|Only) ")
"""Logic that the prover lacks. Read as part of a name, it would give a wrong theory."""


class Claim(NamedTuple):
    """`a cat` or `not furry`. A kind is kept apart from an adjective of the same spelling."""

    word: str
    is_kind: bool
    holds: bool = True

    def about(self, name: str) -> str:
        article = ("an " if self.word[0].lower() in "aeiou" else "a ") if self.is_kind else ""
        return f"{name} is {'' if self.holds else 'not '}{article}{self.word}."

    def opposite(self) -> "Claim":
        return self._replace(holds=not self.holds)


def sentences(text: str) -> list[str]:
    return [f"{' '.join(part.split())}." for part in text.split(".") if part.strip()]


def simple_sentences(sentence: str) -> list[str]:
    """A sentence as ones of the generator's plain form, with one claim each.

    "All cats are felines and not cold." is "Cats are felines." and "Cats are not cold."
    """
    parts = re.fullmatch(r"(?:(All|No|An?) )?(.{1,80}?) (is|are) (.{1,400})\.", sentence)
    if parts is None:
        return [sentence]
    quantifier, subject, verb, predicate = parts.groups()
    claims = re.split(r",? and |, ", predicate)
    if len(claims) > 1 and (quantifier == "No" or claims[0].startswith("not ")):
        return [sentence]  # "not red and cold" can be read in two ways, so it is refused.
    if quantifier:
        subject = f"Every {subject}" if verb == "is" else subject[0].upper() + subject[1:]
    denial = "not " if quantifier == "No" else ""
    return [f"{subject} {verb} {denial}{claim}." for claim in claims]


def _claim(negation: str | None, phrase: str) -> Claim:
    kind = re.fullmatch(r"an? (.+)", phrase)
    return Claim(kind[1] if kind else phrase, bool(kind), not negation)


def parse_fact(sentence: str) -> tuple[str, Claim] | None:
    match = re.fullmatch(rf"(\w{{1,80}}) is (not )?({_WORDS})\.?", sentence)
    return (match[1], _claim(match[2], match[3])) if match else None


def plural(noun: str) -> str:
    if noun.lower() == "sheep":
        return noun
    if re.search("[^aeiou]y$", noun):
        return noun[:-1] + "ies"
    return noun + ("es" if re.search("(s|x|z|ch|sh)$", noun) else "s")


def _singular(phrase: str) -> str:
    """A guess, for a noun that the problem spells only in the plural."""
    for ending, stem in (("ies$", "y"), ("(us|ss|x|ch|sh)es$", r"\1"), ("(?<![us])s$", "")):
        if re.search(ending, phrase):
            return re.sub(ending, stem, phrase)
    return phrase


class Theory:
    """The rules and facts of one problem. It is also its search space."""

    root = ""

    def __init__(self, context: str, statement: str) -> None:
        query = parse_fact(statement)
        if query is None or _BEYOND_US.search(statement):
            raise ValueError(f"cannot read the query {statement!r:.80}")
        self.name, self.asked = query
        self.rules: dict[str, tuple[Claim, Claim]] = {}
        self.given: list[str] = []
        parts = sentences(context)
        if len(parts) > MAX_SENTENCES:
            raise ValueError(f"a problem may have at most {MAX_SENTENCES:,} sentences")
        parts = [simple for sentence in parts for simple in simple_sentences(sentence)]
        if unread := next(filter(_BEYOND_US.search, parts), None):
            raise ValueError(f"cannot read the sentence {unread!r:.80}")
        nouns = re.findall(
            rf"(?:^(?:Every|Each)| is (?:not )?an?) ({_WORDS}?)(?= is |\.)",
            "\n".join([*parts, statement.rstrip(".") + "."]),
            re.MULTILINE,
        )
        self._singulars = {plural(noun).lower(): noun for noun in nouns}
        self._about: dict[Claim, list[str]] = defaultdict(list)
        for sentence in parts:
            if rule := self.parse_rule(sentence):
                self.rules[sentence] = rule
                self._about[_folded(rule[0])].append(sentence)
            elif fact := parse_fact(sentence):
                self.given += [sentence] if fact[0] == self.name else []
            else:
                raise ValueError(f"cannot read the sentence {sentence!r:.80}")

    def parse_rule(self, sentence: str) -> tuple[Claim, Claim] | None:
        if match := re.fullmatch(rf"(?:Every|Each) ({_WORDS}?) is (not )?({_WORDS})\.", sentence):
            return Claim(match[1], True), _claim(match[2], match[3])
        if match := re.fullmatch(rf"({_WORDS}?) are (not )?({_WORDS})\.", sentence):
            subject, phrase = (
                self._singulars.get(p.lower()) or _singular(p) for p in match.group(1, 3)
            )
            is_kind = phrase != match[3] or match[3].lower() in self._singulars
            return Claim(subject, True), Claim(phrase, is_kind, not match[2])
        return None

    def moves(self, state: str) -> Sequence[Branch]:
        if state == self.root:
            following = self.given
        elif state in self.rules:
            following = [self.rules[state][1].about(self.name)]
        elif (fact := parse_fact(state)) and fact[0] == self.name:
            claim = _folded(fact[1])
            if claim in (_folded(self.asked), _folded(self.asked.opposite())):
                verdict = f"The answer is {str(claim.holds == self.asked.holds).lower()}."
                return [Branch(verdict, verdict, "goal")]
            following = self._about.get(claim, [])
        else:
            following = []
        return [Branch(sentence, sentence) for sentence in following]

    def conclusions(self) -> set[str]:
        """Every final verdict that can be derived: one, in a sound problem."""
        seen, queue = set[str](), [self.root]
        for state in queue:
            fresh = {branch.state for branch in self.moves(state)} - seen
            seen |= fresh
            queue += fresh
        return {state for state in seen if state.startswith("The answer is")}

    def proves(self, steps: Sequence[str]) -> bool:
        """Whether each step follows from earlier ones, and they settle the query."""
        known = {_folded(fact[1]) for s in self.given if (fact := parse_fact(s))}
        stated = {tuple(map(_folded, rule)) for rule in self.rules.values()}
        cited: list[tuple[Claim, ...]] = []
        for step in steps:
            if rule := self.parse_rule(step):
                cited.append(tuple(map(_folded, rule)))
                if cited[-1] not in stated:
                    return False
            elif (fact := parse_fact(step)) and fact[0] == self.name:
                claim = _folded(fact[1])
                if claim not in known and not any(p in known and c == claim for p, c in cited):
                    return False
                known.add(claim)
            elif not step.startswith("The answer is"):
                return False
        return bool(known & {_folded(self.asked), _folded(self.asked.opposite())})


def _folded(claim: Claim) -> Claim:
    return claim._replace(word=claim.word.lower())
