"""The engine's side of the ranks. The caller's process holds none, so it can end them all whatever they wait for."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn, cast

from framework import EngineError, InferError
from framework.backend import Token
from framework.sampling import Draw
from framework_native.blueprint import Blueprint, Loaded
from framework_native.kernels.hooks import LayerHook
from framework_native.kernels.runner import ReadTokens, Runner
from framework_native.models.adapter import Adapter
from framework_native.models.weights import Weights
from framework_native.parallel.transfer import Fetch, for_ranks, raw_bytes
from framework_native.scheduling.plan import StepPlan

# Run afresh: a fork would inherit CUDA and threads, and multiprocessing's spawn would run the caller's script again.
WORKER = [sys.executable, "-P", "-m", "framework_native.parallel.worker"]
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_MOMENT_SECONDS = 0.2
_EXIT_SECONDS = 5


class Call(NamedTuple):
    """Of a method of every rank's runner, between steps."""

    method: str
    arguments: tuple[Any, ...]


class CallResult(NamedTuple):
    value: Any = None
    refusal: Exception | None = None


def start_ranks(blueprint: Blueprint) -> tuple[Runner, Loaded]:
    ranks = Ranks()
    try:
        return ranks, ranks.load(blueprint)
    except BaseException:
        ranks.close()
        raise


class Ranks:
    runs_ahead = False

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        self._folder = tempfile.mkdtemp(prefix="framework-ranks-")  # the ranks meet in a file, and not at a port
        self._ended: list[int] = []  # in order
        self._one_ended = threading.Event()

    def load(self, blueprint: Blueprint) -> Loaded:
        count = blueprint.options.tensor_parallel_size
        for rank in range(count):
            self._spawn(rank, count)
        for rank in range(count):
            threading.Thread(target=self._watch, args=(rank,), name="framework-rank", daemon=True).start()
        self._send(self._connections, replace(blueprint, weights=for_ranks(blueprint.weights)))
        reports: list[Loaded] = self._receive(self._connections, blueprint.weights)
        self.runs_ahead = blueprint.gpu is not None
        return replace(
            reports[0],
            unit_bytes=sum(report.unit_bytes for report in reports),
            warnings=list(dict.fromkeys(warning for report in reports for warning in report.warnings)),
        )

    def start(self, plan: StepPlan, draws: Sequence[Draw]) -> ReadTokens:
        self._send(self._connections, (plan, draws))
        return self._read

    def head_rows(self, plan: StepPlan) -> Any:
        return self._call("head_rows", plan)[0]

    def set_hooks(self, hooks: Mapping[int, LayerHook]) -> None:
        self._call("set_hooks", hooks)

    def read_activations(self) -> dict[int, Any]:
        return dict(self._call("read_activations")[0])  # every rank holds the whole stream

    def update_weights(self, weights: Weights) -> int:
        return sum(self._call("update_weights", for_ranks(weights), weights=weights))

    def load_adapter(self, adapter: Adapter) -> None:
        self._call("load_adapter", adapter)

    def unload_adapter(self, digest: str) -> None:
        self._call("unload_adapter", digest)

    def sleep(self) -> None:
        self._call("sleep")

    def release_weights(self) -> None:
        self._call("release_weights")

    def wake(self) -> None:
        self._call("wake")

    def interrupt(self) -> None:
        for process in self._processes:
            process.kill()

    def close(self) -> None:
        self.interrupt()
        for process in self._processes:
            process.wait()
        for connection in self._connections:
            connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _call(self, method: str, *arguments: Any, weights: Weights | None = None) -> list[Any]:
        self._send(self._connections, Call(method, arguments))
        answers: list[CallResult] = self._receive(self._connections, weights)
        refusals = [answer.refusal for answer in answers if answer.refusal is not None]
        if len(refusals) == len(answers):
            raise refusals[0]
        if refusals:
            self._fail(EngineError(f"only some ranks could {method}, so load the engine again: {refusals[0]}"))
        return [answer.value for answer in answers]

    def _read(self) -> list[Token | None]:
        """The tokens of the oldest step that has not been read."""
        self._send(self._connections[:1], None)
        tokens: list[Token | None] = self._receive(self._connections[:1])[0]
        return tokens

    def _spawn(self, rank: int, count: int) -> None:
        environment = {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": f"={_LOOPBACK}",
            "NCCL_IB_DISABLE": "1",
        }
        ours, theirs = socket.socketpair()
        with theirs:
            ours.setblocking(True)  # whatever socket.setdefaulttimeout says
            theirs.setblocking(True)
            self._connections.append(Connection(ours.detach()))
            self._processes.append(
                subprocess.Popen(
                    [*WORKER, *map(str, (rank, count, self._folder, theirs.fileno(), os.getpid()))],
                    env=os.environ | environment,
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # the caller's stdout is for results
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C cancels requests, and must not end the engine
                )
            )

    def _watch(self, rank: int) -> None:
        self._processes[rank].wait()
        self._ended.append(rank)
        self._one_ended.set()
        self.interrupt()

    def _send(self, connections: Sequence[Connection], message: Any) -> None:
        self._send_bytes(connections, pickle.dumps(message))

    def _send_bytes(self, connections: Sequence[Connection], data: bytes | memoryview) -> None:
        for connection in connections:
            try:
                connection.send_bytes(data)
            except OSError:
                self._fail()

    def _receive(self, awaited: Sequence[Connection], weights: Weights | None = None) -> list[Any]:
        """Meanwhile it serves the tensors of `weights`. The ranks ask in one order, so each is read once."""
        replies: dict[Connection, Any] = {}
        while len(replies) < len(awaited):
            for connection in cast(list[Connection], wait(self._connections)):
                try:
                    replies[connection] = connection.recv()
                except (EOFError, OSError):
                    self._fail()
                if isinstance(replies[connection], InferError):
                    self._fail(replies[connection])
            if weights is not None and len(replies) == len(awaited):
                asked = {each: replies.pop(each).name for each in awaited if isinstance(replies[each], Fetch)}
                for name in dict.fromkeys(asked.values()):
                    askers = [each for each in asked if asked[each] == name]
                    self._send_bytes(askers, raw_bytes(weights.unread[name].read()))
        return [replies[connection] for connection in awaited]

    def _fail(self, reported: InferError | None = None) -> NoReturn:
        # The others report broken links when a rank dies, and may be heard before its death is.
        self._one_ended.wait(_MOMENT_SECONDS if reported else _EXIT_SECONDS)
        rank = self._ended[0] if self._ended else None
        self.close()
        if rank is None:
            raise reported or EngineError("a tensor-parallel rank stopped answering")
        status = self._processes[rank].returncode
        cause = f"signal {-status}: {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        raise EngineError(f"tensor-parallel rank {rank} died ({cause}); load the engine again")
