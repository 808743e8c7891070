"""Which encoding a file has. charset-normalizer gives the plausible ones, and a file is read only if they agree."""

import codecs
import io
import itertools
import re
import unicodedata
from collections.abc import Iterator

from framework.apps.jobs.text import MAX_ROW_LENGTH, is_undecoded
from framework.contract.errors import InvalidRequestError

# What Excel's plain "CSV" is on Windows, by locale; then its "CSV (Macintosh)" and "CSV (MS-DOS)".
_WINDOWS = [f"cp{number}" for number in (1252, 1250, 1251, *range(1253, 1259), 874, 932, 949, 950)] + ["gb18030"]
_OTHERS = ["mac_roman", "cp850"]
_CHAOS_MARGIN = 0.1
_SAMPLE_BYTES = 1 << 16
_FOREIGN = r"[^\0-\u036f\u1e00-\u2bff\ufb00-\ufb06]"  # neither a Latin letter nor a symbol
_FOREIGN_RUN, _FOREIGN_TEXT = re.compile(_FOREIGN + "+"), re.compile(f"(?:{_FOREIGN} ?){{8}}")
_RARE_IN_WINDOWS = re.compile(rb"[\x81-\x84\x86-\x90\x98\x9a\x9b\x9d-\x9f]")  # the others keep accented letters here


def require_known(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError, TypeError):
        raise InvalidRequestError(f"unknown encoding {encoding!r:.40}; give one such as utf-8 or cp1252") from None


def find_encoding(stream: io.BufferedReader, name: str) -> str | None:
    """None for UTF-8, and for what `as_text` reads by its byte-order mark or refuses."""
    head = stream.peek(64)[:64]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head:
        return None
    is_marked, good, bad, sample = head.startswith(codecs.BOM_UTF8), 0, 0, b""
    first = 0
    for number, line in _non_ascii_lines(stream):
        if not is_undecoded(line.replace(b"\0", b"").decode(errors="surrogateescape")):
            good += 1
            continue
        bad, first = bad + 1, first or number
        if len(sample) < _SAMPLE_BYTES:
            sample += line
    if not bad:
        return None
    if is_marked or 10 * good > bad:  # a short line of another encoding can be valid UTF-8 by chance
        raise InvalidRequestError(
            f"{name}, line {first}: this is not UTF-8 text, though other lines are; mend it, or name the file's "
            "encoding with --encoding (with utf-8, such lines become error rows)"
        )
    plausible = _plausible(sample)
    for number, line in _non_ascii_lines(stream):
        readings = {line.decode(each, "replace"): each for each in reversed(plausible)}
        if len(readings) != 1 or "\ufffd" in min(readings):
            raise InvalidRequestError(
                f"{name} is not UTF-8{_shown(number, readings, plausible)}; name its encoding, as in --encoding "
                f"{(plausible or _WINDOWS)[0]}, or save it as UTF-8"
            )
    return plausible[0]


def _non_ascii_lines(stream: io.BufferedReader) -> Iterator[tuple[int, bytes]]:
    stream.seek(0)
    text = io.TextIOWrapper(stream, "latin-1")  # for its line endings
    try:
        for number, line in enumerate(iter(lambda: text.readline(4 * MAX_ROW_LENGTH), ""), start=1):
            if len(line) == 4 * MAX_ROW_LENGTH:  # it may end inside a character
                return
            if not line.isascii():
                yield number, line.encode("latin-1")
    finally:
        text.detach()


def _plausible(sample: bytes) -> list[str]:
    from charset_normalizer import from_bytes

    found = from_bytes(sample, cp_isolation=_WINDOWS, preemptive_behaviour=False, enable_fallback=False)
    matches = [each for each in found if not _only_spoils_latin_words(str(each))]
    least = min((each.chaos for each in matches), default=1.0)
    kept = [each for each in matches if each.chaos <= least + _CHAOS_MARGIN]
    names = {name for each in kept for name in each.could_be_from_charset}
    # Only a text in another script, and more than a word of it, rules out the Western encodings.
    if least > _CHAOS_MARGIN or not any(_FOREIGN_TEXT.search(str(each)) for each in kept):
        names |= {"cp1252", *(_OTHERS if not kept or _RARE_IN_WINDOWS.search(sample) else ())}
    return [name for name in _WINDOWS + _OTHERS if name in names]


def _only_spoils_latin_words(text: str) -> bool:
    """charset-normalizer finds nothing wrong with "caf" and a Cyrillic letter."""
    runs = [run for run in _FOREIGN_RUN.finditer(text) if unicodedata.category(run[0][0])[0] in "LMC"]
    around = (text[max(0, run.start() - 1) : run.end() + 1] for run in runs)
    return bool(runs) and all(len(each) <= 4 and re.search("[A-Za-z]", each) for each in around)


def _shown(number: int, readings: dict[str, str], order: list[str]) -> str:
    if len(readings) < 2:
        return f" (line {number})"
    texts = sorted(readings, key=lambda each: order.index(readings[each]))[:3]
    start = max(
        0, sum(1 for _ in itertools.takewhile(lambda each: len(set(each)) == 1, zip(*texts, strict=False))) - 12
    )
    shown = (f"{text[start : start + 28].strip()!r} in {readings[text]}" for text in texts)
    return f", and line {number} reads as {' or '.join(shown)}"
