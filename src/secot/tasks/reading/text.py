r"""LaTeX and Markdown as plain text, and plain text as sentences.

    **\(\frac{1{,}000}{4} \text{ kg}\)**    becomes    1,000/4 kg

Markup that changes a value, such as `\sqrt` or `^`, stays, so that no reader takes the number
without it. Every pattern does bounded work at each place, so time is linear in the text.
"""

import re

BOLD = re.compile(r"(?<![\w)])\*\*(?=[^\s*])([^\n]{1,300}?)(?<=\S)\*\*(?![0-9(])")

_MAX_NESTING = 8
_STYLED = re.compile(
    r"\\(?:boxed|fbox|text(?:bf|it|tt|rm)?|math(?:bf|rm|it|tt)|mbox|bm|boldsymbol|underline)"
    r" ?\{([^{}]{0,2000}+)\}"
)
_FRACTION = re.compile(r"\\[dt]?frac ?\{([^{}]{1,200}+)\} ?\{([^{}]{1,200}+)\}")
_SYMBOLS = str.maketrans("\u00d7\u00b7\u22c5\u00f7\u2212\u2013\u2248\u00a0\u2019", "***/--= '")
_REPLACEMENTS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\{,\}", ","),
        (r"\\!|(?<=[0-9])(?:\\,|[\u2009\u202f])(?=[0-9]{3})", ""),
        (r"\^\{?\\circ\}?|(?<=[a-z}])\^(?:[23]|\{[23]\})", ""),  # Degrees, and square metres.
        (r"\\(?:times|cdot|ast)(?![a-z])", "*"),
        (r"\\div(?![a-z])", "/"),
        (r"\\approx(?![a-z])", "="),
        (r"\\(?:to|(?:long)?[rR]ightarrow)(?![a-z])", "\u2192"),
        (r"\\(?:left|right)(?=[()\[\]])|\\(?=[$%*])", ""),
        (r"\\(?:[()\[\],;: \\]|q?quad|displaystyle|(?:begin|end)\{[a-z*]{1,12}\})", " "),
        (r'```[a-z]{0,12}|`|"""|</?(?:answer|b|strong)>', " "),
        (r"<<[^<>]{1,200}+>>", ""),  # GSM8K's calculator notes.
        (r"(?<= )!=|\\neq?(?![a-z])", "\u2260"),
        (r">=", "\u2265"),
        (r"<=", "\u2264"),
    )
]

_BULLET = re.compile(r"^[ \t]{0,12}(?:[-*+>\u2022]|#{1,6}|[0-9]{1,3}[.)])[ \t]+(?=\S)")
_BOUNDARY = re.compile(r"(?<=[.!?])(?<!\bMr\.)(?<!\bMs\.)(?<!\bDr\.)(?<!\bMrs\.) +(?=[A-Z])")
_OPENS_WITH_OR = re.compile(r"(?i)\W{0,9}or\b")


def plain(text: str) -> str:
    text = BOLD.sub(r" \1 ", text.translate(_SYMBOLS))
    for pattern, replacement in _REPLACEMENTS:
        text = pattern.sub(replacement, text)
    for _ in range(_MAX_NESTING * ("\\" in text)):
        text = _FRACTION.sub(_as_division, _STYLED.sub(r" \1 ", text))
    return text


def _as_division(fraction: re.Match[str]) -> str:
    top, bottom = fraction[1].strip(), fraction[2].strip()
    if top.isdecimal() and bottom.isdecimal():
        before = fraction.string[max(fraction.start() - 9, 0) : fraction.start()]
        follows_division = before.rstrip().endswith("/")
        return f" ({top}/{bottom}) " if follows_division else f" {top}/{bottom} "
    return f" (({top})/({bottom})) "


def sentences_of(text: str) -> list[str]:
    """Sentences and lines, without bullets. An "or" joins two, since it may offer a choice."""
    groups: list[list[str]] = []
    for line in text.splitlines():
        for sentence in _BOUNDARY.split(_BULLET.sub("", line).strip()):
            if not re.search(r"\w", plain(sentence)):
                continue
            if groups and (_OPENS_WITH_OR.match(sentence) or _ends_with_or(groups[-1][-1])):
                groups[-1].append(sentence)
            else:
                groups.append([sentence])
    return [" ".join(group) for group in groups]


def _ends_with_or(sentence: str) -> bool:
    return bool(re.search(r"(?i)\bor\W*$", sentence[-12:]))
