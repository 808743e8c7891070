"""One rank's process. It loads its shard, then obeys the engine until the engine ends it."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path

_ORPHAN_CHECK_SECONDS = 0.2


def main(rank: int, count: int, folder: Path, engine: Connection) -> None:
    from framework import InferError
    from framework.backend import engine_error

    try:
        _serve(rank, count, folder, engine)
    except Exception as error:
        report = error if isinstance(error, InferError) else engine_error(f"tensor-parallel rank {rank} failed", error)
        with contextlib.suppress(EOFError, OSError):  # the engine is gone
            engine.send(report)
            while True:  # exiting would break the other ranks' links, and their errors would hide this one
                engine.recv_bytes()


def _serve(rank: int, count: int, folder: Path, engine: Connection) -> None:
    import torch
    from torch import distributed

    from framework import EngineError
    from framework.backend import explain_failures
    from framework_native.blueprint import Blueprint
    from framework_native.kernels.runner import REFUSALS, ReadTokens, StepError
    from framework_native.loading import load_rank
    from framework_native.parallel.ranks import Call, CallResult
    from framework_native.parallel.transfer import RemoteEntry

    RemoteEntry.engine = engine
    blueprint: Blueprint = engine.recv()
    options = blueprint.options
    # Otherwise torch only copies rows, and its threads would fight the kernels'.
    torch.set_num_threads(options.threads_per_rank() if options.kernels == "reference" else 1)
    with explain_failures(blueprint.name):
        if blueprint.gpu is not None:
            torch.cuda.set_device(blueprint.gpu + rank)
        store = distributed.FileStore(str(folder / "store"), count)  # type: ignore[attr-defined, unused-ignore]
        backend = "gloo" if blueprint.gpu is None else "nccl"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=count)
        runner, loaded = load_rank(blueprint, rank)
    engine.send(loaded)

    unread: deque[ReadTokens] = deque(maxlen=2)  # only the first rank's are ever read
    while True:
        if (step := engine.recv()) is None:
            engine.send(unread.popleft()())
            continue
        if isinstance(step, Call):
            try:
                engine.send(CallResult(getattr(runner, step.method)(*step.arguments)))
            except REFUSALS as error:
                engine.send(CallResult(refusal=error))
            continue
        try:
            unread.append(runner.start(*step))
        except StepError as error:  # the other ranks went on, and cannot be brought back in step
            raise EngineError(f"tensor-parallel rank {rank} failed: {error}") from None


def _exit_with(parent: int, folder: str) -> None:
    """The main thread may be stuck in a collective, where it would never see the engine's process die."""
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    _exit(folder)


def _exit(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # the engine is gone, and cannot
    os._exit(1)  # torch would wait for the other ranks


if __name__ == "__main__":
    rank, count, folder, descriptor, parent = sys.argv[1:]
    threading.Thread(target=_exit_with, args=(int(parent), folder), daemon=True).start()
    main(int(rank), int(count), Path(folder), Connection(int(descriptor)))
    _exit(folder)
