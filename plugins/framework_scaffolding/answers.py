"""Finding the final answer in a text, in a form that is the same however it was written. None where there is none."""

import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Context, Decimal

# A minus counts as a sign unless it follows a term, as in "16-3".
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212\u2013])?(?:\\?[$€£])?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)"
    r"(?:/(?P<divisor>0*[1-9][0-9]*)(?![.,]?[0-9]))?"
)
_THOUSANDS = re.compile(r"(?<=[0-9])(?:\{,\}|,\\!|\\,)(?=[0-9]{3})")
_FRACTION = re.compile(r"\\[dt]?frac(?:\{(-?[0-9]+)\}\{([0-9]+)\}|([0-9])([0-9]))")
_MIXED = re.compile(r"(?<![\w.,/])([0-9]{1,9}) ([0-9]{1,3})/([0-9]{1,3})(?![.,]?[0-9])")
_UNIT_POWER = re.compile(r"(?<=[A-Za-z}])\^(?:[23]|\{[23]\})")
_STYLED = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_NOT_A_NUMBER = re.compile(r"\\sqrt|\\pi|\+|[0-9)]\^(?!\{?\\circ)")
_MARKUP = " \t\r\n:*$([\\"
# Marks before a number alone are GSM8K's. Before anything else, they make a heading.
_ANNOUNCEMENT = re.compile(
    r"(?<!#)####(?=[ $*-]*[0-9](?:[0-9,./]*[0-9])?(?:[.*\s]*$| [a-z]))"
    r"|(?i:\b(?:answer|final number)\b[ *]*(?:is\b|:)|\bfinal answer[ *]*$)",
    re.MULTILINE,
)
_LIST_ITEM = re.compile(r"[0-9]+[.)] +\S")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) ")
_LETTER = r"(?!I [a-z]|A (?!is |because |since )[a-z])([A-J]\b|[a-j](?=[.)\]*]*[ \t]*$))"
_ANNOUNCED_LETTER = re.compile(
    rf"(?:(?i:\b(?:answer|option|choice)\b[ *]*(?:is\b|(?:would|must|should) be\b|:)|\bfinal answer[ *]*$)"
    rf"""[\s:*(\[$\\"']*(?:(?i:option) \(?)?{_LETTER})"""
    r"|\b([A-J])[)*]* is (?:the )?(?:correct|right|best|answer)\b",
    re.MULTILINE,
)
_LEADING_LETTER = re.compile(r"[\s*(\[]*([A-J](?=[.:)\]*]|[ \t]*(?:\n|$))|[a-j](?=[.)\]*]*\s*$))")
_MARKED_LETTER = re.compile(r"\(([A-J])\)")
_DIVISION = Context(prec=28)


def after_reasoning(text: str) -> str:
    """For engines that leave reasoning in the text. Reasoning that never ended holds no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def numeric(text: str) -> str | None:
    """The number in the last box, or else in the announced answer, or else in the last sentence that has one."""
    if stated := stated_number(text):
        return stated
    plain = _UNIT_POWER.sub("", _plain_numbers(text))
    sentence = next((each for each in reversed(_SENTENCE_END.split(plain)) if _NUMBER.search(each)), None)
    return sentence and _concluded(sentence, plain, is_announced=False)


def stated_number(text: str) -> str | None:
    """Only one that is boxed or announced."""
    plain = _UNIT_POWER.sub("", _plain_numbers(text))
    inside = (_last_box(plain) or "").rpartition("=")[2]
    if in_box := _numbers(_STYLED.sub("", inside)) or _numbers(inside)[:1]:
        return boxed(text) if len(in_box) > 1 or _NOT_A_NUMBER.search(inside) else in_box[0]
    announced = _announced(plain)
    return announced and _concluded(announced, plain, is_announced=True)


def _announced(text: str) -> str | None:
    """The line after the last "answer is" or "####", unless that only opens the working."""
    if (announcement := _last(_ANNOUNCEMENT.finditer(text))) is None:
        return None
    line, _, rest = text[announcement.end() :].lstrip(_MARKUP).partition("\n")
    if _LIST_ITEM.match(line) and _NUMBER.search(rest):
        return None
    if _NUMBER.match(line):
        line = re.split(r"[,.;] ", line)[0]
        return None if "=" in line and "=" in rest else line
    return line if _NUMBER.search(line) and not _NUMBER.search(rest) else None


def _concluded(sentence: str, text: str, *, is_announced: bool) -> str:
    """In "he pays $8 for 16 glasses", the 16 is the question's, and every wrong sample would agree on it."""
    if "=" in sentence and (results := _numbers(sentence.rpartition("=")[2])):
        return results[0]
    if is_announced and _NUMBER.match(sentence):
        return _numbers(sentence)[0]
    numbers = _numbers(" ; ".join(sentence.split("**")[1::2])) or _numbers(sentence)
    worked_out = (_NUMBER.match(side.lstrip(_MARKUP)) for side in reversed(text.split("=")[1:]))
    latest = next((each for each in map(_canonical, filter(None, worked_out)) if each in numbers), None)
    return latest or numbers[0 if is_announced else -1]


def boxed(text: str) -> str | None:
    """What the last \\boxed{} holds, without spaces."""
    inside = _STYLED.sub(r"\1", _last_box(text) or "").replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac")
    as_number = _NUMBER.fullmatch("".join(_plain_numbers(inside).split()))
    return _canonical(as_number) if as_number else "".join(inside.split()) or None


def choice(text: str) -> str | None:
    """A letter from A to J: boxed, announced, leading the text, or else the last in brackets."""
    match = (
        _LEADING_LETTER.match(_STYLED.sub(r"\1", _last_box(text) or ""))
        or _last(_ANNOUNCED_LETTER.finditer(text))
        or _LEADING_LETTER.match(text)
        or _last(_MARKED_LETTER.finditer(text))
    )
    return match[match.lastindex or 1].upper() if match else None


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
    opening = _last(re.finditer(r"\\boxed ?\{", text))
    rest, depth = text[opening.end() :] if opening else "", 1
    for mark in re.finditer(r"\\.|[{}]", rest):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if depth == 0:
            return rest[: mark.start()]
    return None


def _plain_numbers(text: str) -> str:
    """LaTeX's separators and fractions, and mixed numbers, as `_NUMBER` reads them."""

    def fraction(match: re.Match[str]) -> str:
        space = " " if match.string[match.start() - 1 : match.start()].isdigit() else ""
        return space + "/".join(filter(None, match.groups()))

    def improper(match: re.Match[str]) -> str:
        whole, above, below = map(int, match.groups())
        return f"{whole * below + above}/{below}" if above < below else match[0]

    return _MIXED.sub(improper, _FRACTION.sub(fraction, _THOUSANDS.sub(",", text)))


def _numbers(text: str) -> list[str]:
    return [_canonical(match) for match in _NUMBER.finditer(text)]


def _canonical(number: re.Match[str]) -> str:
    value = Decimal(number["digits"].replace(",", ""))
    if number["divisor"]:
        value = _DIVISION.divide(value, Decimal(number["divisor"]))
    digits = f"{value:f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return f"-{digits}" if number["sign"] and value else digits
