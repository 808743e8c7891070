"""Whether the name or path that a server gives for its model stands for the one that was asked for."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from framework import LoadError
from framework.backend import Checkpoint, LocalOptions

ANY_MODEL = ("default", "tgi")  # what SGLang's and TGI's clients call whichever model the server runs

_HUB_CACHE = re.compile(r"models--(.+?)--(.+)")
_QUANTISATION = r"(?:UD-)?(?:[IT]?Q\d\w*|B?FP?(?:16|32)|MXFP4\w*)"
# What converting a model adds to its name: `Name-Q4_K_M-00001-of-00002.gguf`, or the repository `Name-GGUF:Q4_K_M`.
_GGUF_SUFFIX = re.compile(rf"(?:[-._]{_QUANTISATION})?(?:-\d+-of-\d+)?\.gguf$|-GGUF(?::[\w-]+)?$", re.IGNORECASE)


def path_parts(name: str) -> tuple[str, ...]:
    """Split at either slash. A folder in the hub's cache counts as its repository, then its revision."""
    parts = PureWindowsPath(name).parts
    for at, part in enumerate(parts):
        if cached := _HUB_CACHE.fullmatch(part):
            return (*cached.groups(), *parts[at + 2 :])
    return parts


def _repository(name: str) -> tuple[str, ...]:
    """`path_parts`, less any revision."""
    is_cached = any(map(_HUB_CACHE.fullmatch, PureWindowsPath(name).parts))
    return path_parts(name)[:2] if is_cached else path_parts(name)


def _base_name(name: str) -> str:
    return _GGUF_SUFFIX.sub("", "".join(_repository(name)[-1:])).lower()


def shares_base_name(asked: str, served: str) -> bool:
    """Necessary, and no more: `run1/final` and `run2/final` do."""
    return _base_name(asked) == _base_name(served)


def is_same_model(asked: str, served: str) -> bool:
    """By their paths alone."""
    if asked == served:
        return True
    here, there = Path(os.path.expanduser(asked)), Path(served)  # noqa: PTH111 (the method raises for an unknown user)
    is_local = os.path.exists(here)  # noqa: PTH110 (the method raises for a name that is too long)
    if is_local and os.path.exists(there):  # noqa: PTH110
        here, there = here.resolve(), there.resolve()
        is_beside = there.parent == here.parent and shares_base_name(here.name, there.name)
        return there == here or (there.suffix == ".gguf" and (there.parent == here or is_beside))
    wanted, found = (tuple(part.lower() for part in _repository(name)) for name in (asked, served))
    if len(wanted) == 1 and not is_local:
        return wanted == found[-1:] or (shares_base_name(asked, served) and not _GGUF_SUFFIX.search(asked))
    shared = min(len(wanted), len(found))
    return shared > 1 and wanted[-shared:] == found[-shared:]


def _is_copy_of_repository(asked: str, served: str) -> bool:
    """A hub model is usually downloaded or converted under its own name. Only the hub tells its id from a path."""
    is_id = len(PureWindowsPath(asked).parts) == 2 and not os.path.exists(asked)  # noqa: PTH110
    found = _repository(served)
    is_other_id = len(found) == 2 and not (PureWindowsPath(found[0]).anchor or _GGUF_SUFFIX.search(served))
    if not is_id or is_other_id or not shares_base_name(asked, served):
        return False
    try:
        Checkpoint(asked, LocalOptions())
    except LoadError:
        return False
    return True


def require_model(asked: str, name: str, source: str) -> None:
    """For a server that calls its model `name`, and loaded it from `source`. Many answer to any name."""
    if any(fits(asked, each) for fits in (is_same_model, _is_copy_of_repository) for each in {name, source}):
        return
    loaded = "" if source == name else f" (from {source!r:.200})"
    raise LoadError(
        f"{asked!r} was asked for, but the server runs {name!r:.200}{loaded}; if that is the model you mean, "
        "give the server's name for it as the model, and any hub id or folder of yours as tokenizer="
    )


def pick_model(asked: str, listed: Iterable[tuple[str, str]]) -> str | None:
    """The name that `asked` stands for, among a server's pairs of a name and a source."""
    listed = list(listed)
    for found in (
        [pair for pair in listed if pair[0] == asked],
        [pair for pair in listed if any(is_same_model(asked, each) for each in pair)],
        [pair for pair in listed if any(shares_base_name(asked, each) for each in pair)],
    ):
        if len({source for _, source in found}) > 1:
            raise LoadError(f"{asked!r} could be the server's {found[0][0]!r:.200} or {found[-1][0]!r:.200}")
        if found:
            return found[0][0]
    return None
