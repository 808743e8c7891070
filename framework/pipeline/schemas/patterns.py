"""The patterns and formats of strings."""

import re
from collections.abc import Iterator

from framework.contract.errors import InvalidRequestError

_MOST_REPEATS = 100_000  # the matcher that checks an answer writes counted repeats out
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|\{\d{1,30}|.", re.DOTALL)
_BACK_REFERENCE = re.compile(r"\\[1-9k]")

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?"
_OFFSET = "(?:[zZ]|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"

# llguidance's own dates include the year 0 and every 29 February, which no parser takes.
FORMAT_PATTERNS = {
    "date": DATE,
    "time": CLOCK + _OFFSET,
    "date-time": f"{DATE}[tT]{CLOCK}{_OFFSET}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "base64": "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
    "base64url": "(?:[A-Za-z0-9_-]{4})*(?:[A-Za-z0-9_-]{2}(?:==)?|[A-Za-z0-9_-]{3}=?)?",
    "fraction": "-?[0-9]+(?:/[1-9][0-9]*)?",
}
FORMAT_PATTERNS["byte"] = FORMAT_PATTERNS["base64"]  # OpenAPI's name for it
LLGUIDANCE_FORMATS = ("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
ANY_TEXT_FORMATS = ("path", "file-path", "directory-path", "binary", "password")


def _tokens(pattern: str) -> Iterator[str]:
    return (found[0] for found in _TOKEN.finditer(pattern))


def require_small(pattern: str) -> None:
    sizes, last = [0], 0
    for token in _tokens(pattern):
        if token[0] == "(":
            sizes.append(0)
            continue
        if token[0] == "{" and token != "{":
            last *= max(int(token[1:]) - 1, 0)
        else:
            last = sizes.pop() if token == ")" and len(sizes) > 1 else 1
        sizes[-1] += last
        if sizes[-1] > _MOST_REPEATS:
            raise InvalidRequestError(f"the pattern {pattern!r:.60} repeats over {_MOST_REPEATS} times")


def regular_part(pattern: str) -> str:
    """A pattern that matches at least as much, without the look-around and back-references that no grammar has."""
    kept, hidden = [], 0
    for token in _tokens(pattern):
        if hidden:
            hidden += (token[0] == "(") - (token == ")")
        elif token[0] == "(" and token != "(":
            hidden = 1
        elif _BACK_REFERENCE.fullmatch(token):
            return ""
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def as_whole_match(pattern: str) -> str | None:
    """A schema's pattern may match anywhere, and a grammar's matches all. None if it has an anchor inside a group."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _tokens(pattern):
        depth += (token[0] == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for branch in branches:
        branch[:] = branch[1:] if branch[:1] == ["^"] else ["(?s:.*)", *branch]
        branch[:] = branch[:-1] if branch[-1:] == ["$"] else [*branch, "(?s:.*)"]
    return None if any({"^", "$"} & {*each} for each in branches) else "|".join(map("".join, branches))
