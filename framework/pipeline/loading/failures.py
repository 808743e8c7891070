"""Whatever goes wrong while loading a model, said in one line."""

import contextlib
import errno
from collections.abc import Iterator

from framework.contract.errors import InferError, LoadError, one_line


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _says(error: BaseException, *phrases: str) -> bool:
    """Libraries written in Rust or C++ report the system's errors only as text."""
    return any(phrase in str(error).lower() for phrase in phrases)


def is_disk_full(error: BaseException) -> bool:
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or _says(cause, "no space left on device")
        for cause in causes(error)
    )


@contextlib.contextmanager
def explain_failures(what: str) -> Iterator[None]:
    try:
        yield
    except InferError:
        raise
    except Exception as error:
        if is_disk_full(error):
            reason = "the disk is full; free some space, or point HF_HOME at another disk"
        elif any(
            isinstance(cause, MemoryError) or _says(cause, "allocate memory", "out of memory")
            for cause in causes(error)
        ):
            reason = "not enough memory; free some, or choose a smaller model"
        else:
            reason = one_line(error)
        raise LoadError(f"cannot load {what}: {reason}") from error
