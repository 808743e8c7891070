"""The worker's end of the pipe: settings in its argument, then one JSON line per call and per reply."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

_IDLE_WINDOW_SECONDS = 0.1
_IDLE_CORE_SHARE = 0.1
_IDLE_ATTEMPTS = 50


class Worker(Protocol):
    """It also has `generate`: greedy, ignoring EOS, and returning the seconds taken and each output's length."""

    def version(self) -> str: ...


def serve(load: Callable[..., Worker], runs_alone: bool = False) -> None:
    # Libraries print to stdout, some of them from C++, so the replies get a descriptor of their own.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        worker = load(**json.loads(sys.argv[1]))
        for line in sys.stdin:
            call = json.loads(line)
            result: Any = getattr(worker, call["method"])(**call["arguments"])
            if not runs_alone:
                _wait_until_idle()
            print(json.dumps(result), file=replies, flush=True)


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would take cores from the next engine's turn."""
    for _ in range(_IDLE_ATTEMPTS):
        before = time.process_time()
        time.sleep(_IDLE_WINDOW_SECONDS)
        if time.process_time() - before < _IDLE_CORE_SHARE * _IDLE_WINDOW_SECONDS:
            return
    raise RuntimeError("the engine keeps using the CPU while idle, which would slow the others down")
