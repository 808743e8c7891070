"""One job to an output. The system frees a `flock` however its holder ends; a lock file serves where that fails."""

import contextlib
import fcntl
import os
from pathlib import Path
from typing import BinaryIO

from framework.contract.errors import InvalidRequestError


def open_locked(path: Path, held: contextlib.ExitStack) -> BinaryIO:
    """Opens or creates the file. Closing both it and `held` gives the lock up."""
    # One machine may have flock for a shared folder and another not, so each kind of lock leaves a sign for the other.
    lock_file, flock_sign = (path.with_name(f".{path.name}.{kind}") for kind in ("lock", "flocked"))
    file, has_flock = _open_with_flock(path)
    with contextlib.ExitStack() as undo:
        undo.callback(file.close)
        if has_flock:
            flock_sign.touch()
            held.callback(flock_sign.unlink, missing_ok=True)
        if not has_flock or lock_file.exists():
            _take_lock_file(path, lock_file, held)
        if not has_flock and flock_sign.exists():
            raise _in_use(path, flock_sign)
        if not _is_at(path, file):  # the job that held it has just replaced it
            raise InvalidRequestError(f"another job is writing {path}")
        undo.pop_all()
    return file


def _open_with_flock(path: Path) -> tuple[BinaryIO, bool]:
    while True:
        file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise InvalidRequestError(f"another job is writing {path}") from None
        except OSError:
            return file, False
        if _is_at(path, file):
            return file, True
        file.close()


def _is_at(path: Path, file: BinaryIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))


def _take_lock_file(path: Path, lock_file: Path, held: contextlib.ExitStack) -> None:
    import filelock  # slow to import

    lock = filelock.SoftFileLock(lock_file, thread_local=False)
    try:
        lock.acquire(timeout=0.25)  # time to break one that a dead process of this machine has left
    except filelock.Timeout:
        raise _in_use(path, lock_file) from None
    held.callback(lock.release)


def _in_use(path: Path, sign: Path) -> InvalidRequestError:
    return InvalidRequestError(f"another job is writing {path}; if it was killed, delete {sign}")
