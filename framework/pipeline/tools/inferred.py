"""Works a format out from how a chat template renders calls, where it writes their arguments as JSON."""

import re
from collections.abc import Callable, Sequence

from framework.pipeline.tools.layouts import PLACEHOLDER, CallLayout

_NAMES = ("probe_first", "probe_second")
_CALL = r'(?:probe_first|probe_second)(?P<middle>.{0,200}?)\{\s*"probe_key":\s*1\s*\}'
_OPENER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def inferred_layout(render: Callable[[Sequence[str], dict[str, int]], str | None]) -> CallLayout | None:
    """`render` gives the reply that calls the named tools, up to its end token, or None if the template refuses it."""
    one, two = (
        re.split(_CALL, render(names, {"probe_key": 1}) or "", flags=re.DOTALL) for names in (_NAMES[:1], _NAMES)
    )
    if len(one) != 3 or any("probe_" in text or PLACEHOLDER.search(text) for text in one):
        return None
    before, middle, after = one[0].lstrip(), one[1], one[2].rstrip()
    if not (opener := _OPENER.match(before)) or middle[:1] not in '<>[]{}()"\n':
        return None
    call = f"{{name}}{middle}{{arguments}}"
    is_parallel = len(two) == 5 and (two[0], two[1], two[3], two[4]) == (one[0], middle, middle, one[2])
    between = two[2] if is_parallel else ""
    if is_parallel and after and opener[0] not in between:  # one pair of marks is around them all
        return CallLayout(name="inferred", openers=(opener[0],), open=before, call=call, between=between, close=after)
    between = between.removeprefix(after).removesuffix(before)
    return CallLayout(
        name="inferred", openers=(opener[0],), call=before + call + after, between=between, parallel=is_parallel
    )
