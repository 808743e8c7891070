"""Finding the final answer in a text, in a form that is the same however it was written. None where there is none."""

import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Context, Decimal

# A minus counts as a sign unless it follows a term, as in "16-3".
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212])?(?:\\?[$€£])?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:/(?P<divisor>0*[1-9][0-9]*)(?![.,]?[0-9]))?"
)
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
_ANNOUNCEMENT = re.compile(r"####|\banswer\b[ *]*(?:is\b|:)", re.IGNORECASE)
_ANNOUNCED_LETTER = re.compile(
    r"(?i:\b(?:answer|option|choice)\b[ *]*(?:is\b|:))[\s:*(\[]*(?:(?i:option) )?(?!I [a-z])([A-J])\b"
)
_LEADING_LETTER = re.compile(r"[\s*(\[]*([A-J](?=[.:)\]*]|[ \t]*(?:\n|$))|[a-j](?=[.)\]*]*\s*$))")
_MARKED_LETTER = re.compile(r"\(([A-J])\)")
_DIVISION = Context(prec=28)


def after_reasoning(text: str) -> str:
    """For engines that leave reasoning in the text. Reasoning that never ended holds no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def numeric(text: str) -> str | None:
    """The number in the last box, or else the first after the last "answer is" or "####", or else the last."""
    text = _FRACTION.sub(r"\1/\2", text.replace("{,}", ","))
    announcement = _last(_ANNOUNCEMENT.finditer(text))
    line = text[announcement.end() :].lstrip().partition("\n")[0] if announcement else ""
    for part in (_last_box(text) or "", line):
        if match := _NUMBER.search(part.rpartition("=")[2]):
            return _canonical(match)
    return _canonical(match) if (match := _last(_NUMBER.finditer(text))) else None


def boxed(text: str) -> str | None:
    """What the last \\boxed{} holds, without spaces."""
    inside = "".join((_last_box(text) or "").split()).replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    as_number = _NUMBER.fullmatch(_FRACTION.sub(r"\1/\2", inside.replace("{,}", ",")))
    return _canonical(as_number) if as_number else inside or None


def choice(text: str) -> str | None:
    """A letter from A to J: boxed, announced, leading the text, or else the last in brackets."""
    match = (
        _LEADING_LETTER.match((_last_box(text) or "").removeprefix("\\text{").rstrip("}"))
        or _last(_ANNOUNCED_LETTER.finditer(text))
        or _LEADING_LETTER.match(text)
        or _last(_MARKED_LETTER.finditer(text))
    )
    return match[1].upper() if match else None


def whole_text(text: str) -> str | None:
    """Without regard to case, spacing or a final full stop."""
    return " ".join(text.casefold().split()).removesuffix(".") or None


def by_pattern(pattern: re.Pattern[str], text: str) -> str | None:
    """The last match, or its first group."""
    return match[min(pattern.groups, 1)] if (match := _last(pattern.finditer(text))) else None


EXTRACTORS: Mapping[str, Callable[[str], str | None]] = {
    "numeric": numeric,
    "boxed": boxed,
    "choice": choice,
    "text": whole_text,
}


def _last(matches: Iterable[re.Match[str]]) -> re.Match[str] | None:
    return next(reversed(list(matches)), None)


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for mark in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if depth == 0:
            return rest[: mark.start()]
    return None


def _canonical(number: re.Match[str]) -> str:
    value = Decimal(number["digits"].replace(",", ""))
    if number["divisor"]:
        value = _DIVISION.divide(value, Decimal(number["divisor"]))
    digits = f"{value:f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return f"-{digits}" if number["sign"] and value else digits
