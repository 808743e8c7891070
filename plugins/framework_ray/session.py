"""This process's one connection to Ray. One that the user made is used, and left as it was."""

import concurrent.futures
import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

import ray

from framework import InvalidRequestError, LoadError
from framework.backend import one_line

_lock = threading.RLock()
_users = 0  # of a connection made here
_address: str | None = None
_ended = threading.Event()
_holder: threading.Thread | None = None


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)  # raises if Ray has renamed it, rather than starting without the change
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def this_machine_only() -> Iterator[None]:
    """A Ray that starts in this block listens on loopback, and contacts no other host.

    Ray has no public switch for two of its habits. It finds its address by routing a socket to a public DNS server.
    And even with no dashboard and no usage statistics, it starts the dashboard's process, which asks three cloud
    metadata services where it is.
    """
    from ray._private import node, ray_constants

    settings = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)  # for Ray's own processes
    try:
        with (
            _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),
            _replaced(node.Node, "start_api_server", lambda self, **_: setattr(self, "_webui_url", None)),
        ):
            yield
    finally:
        for name, value in before.items():
            del os.environ[name]
            if value is not None:
                os.environ[name] = value


def _start(address: str | None) -> None:
    from ray._private import ray_constants

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    # Ray's handler would turn SIGTERM into a stack dump.
    with _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
        if address is not None:
            ray.init(address, **quiet)
            return
        with this_machine_only():
            ray.init("local", include_dashboard=False, resources={"TPU": 0}, **quiet)  # TPUs are found by metadata


def _hold(address: str | None, started: concurrent.futures.Future[None], ended: threading.Event) -> None:
    """Ray's processes end with the thread that started them, and only on the main one does it take over SIGTERM."""
    try:
        # Ray prints its reports of dead workers on stdout, which belongs to the results.
        with _replaced(ray._private.worker, "_worker_logs_enabled", False):
            _start(address)
            started.set_result(None)
            ended.wait()
    except BaseException as error:
        started.set_exception(error)


def _let_go() -> None:
    _ended.set()
    if _holder is not None:
        _holder.join()


def _require_connected_to(address: str | None) -> None:
    if address in (None, "auto", _address):
        return
    current = "another address" if _address else ray.get_runtime_context().gcs_address
    if address != current and not (address.startswith(("localhost:", "127.")) and _port(address) == _port(current)):
        raise InvalidRequestError(f"this process is connected to the Ray at {current} already; leave address unset")


def _port(address: str) -> str:
    return address.rpartition(":")[2]


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Yields whether the Ray is a local one of ours, which will never have more than it has now."""
    global _users, _address, _ended, _holder
    with _lock:
        if ray.is_initialized():
            _require_connected_to(address)
            is_ours = _users > 0
        else:
            _let_go()  # of a Ray that the user shut down
            address = address or os.environ.get("RAY_ADDRESS") or None
            _address, _ended, _users, is_ours = None if address == "local" else address, threading.Event(), 0, True
            started: concurrent.futures.Future[None] = concurrent.futures.Future()
            _holder = threading.Thread(target=_hold, args=(_address, started, _ended), daemon=True)
            _holder.start()
            if (error := started.exception()) is not None:
                what = f"connect to the Ray at {_address}" if _address else "start a local Ray"
                _address = None
                raise LoadError(f"cannot {what}: {one_line(error)}") from error
        _users += is_ours
        ended = _ended
    try:
        yield is_ours and _address is None
    finally:
        with _lock:
            if is_ours and ended is _ended:
                _users -= 1
                if not _users:
                    ray.shutdown()
                    _address = None
                    _let_go()
