"""Exact arithmetic on text, with + - * / and brackets. Nothing is ever executed."""

import operator
import re
from collections.abc import Callable
from fractions import Fraction

MAX_CHARS = 400
MAX_DEPTH = 30

OPERATIONS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
_SPELLINGS = str.maketrans("\u00d7\u00f7\u2212", "*/-")
_NUMBER = r"[0-9]+\.?[0-9]*|\.[0-9]+"


def evaluate(text: str, signs: bool = False) -> tuple[Fraction, list[Fraction]]:
    """The value of an expression and the numbers in it. `signs` allows a leading + or -.

    Raises `ValueError` for anything but arithmetic, and `ZeroDivisionError`.
    """
    if len(text) > MAX_CHARS:
        raise ValueError(f"the expression is over {MAX_CHARS} characters")
    tokens = ["", *reversed(re.findall(rf"{_NUMBER}|\S", text.translate(_SPELLINGS)))]
    numbers: list[Fraction] = []

    def chain(symbols: tuple[str, str], operand: Callable[[], Fraction]) -> Fraction:
        value = operand()
        while tokens[-1] in symbols:
            value = OPERATIONS[tokens.pop()](value, operand())
        return value

    def expression(depth: int) -> Fraction:
        return chain(("+", "-"), lambda: chain(("*", "/"), lambda: atom(depth)))

    def atom(depth: int) -> Fraction:
        token = tokens.pop()
        if depth > MAX_DEPTH:
            raise ValueError(f"the expression is nested more than {MAX_DEPTH} deep")
        if signs and token in ("+", "-"):
            return OPERATIONS[token](Fraction(0), atom(depth + 1))
        if token == "(":
            value = expression(depth + 1)
            if tokens.pop() != ")":
                raise ValueError("a bracket is not closed")
            return value
        if not re.fullmatch(_NUMBER, token):
            raise ValueError(f"expected a number, found {token!r}")
        numbers.append(Fraction(token))
        return numbers[-1]

    value = expression(0)
    if tokens[-1]:
        raise ValueError(f"unexpected {tokens[-1]!r}")
    return value, numbers
