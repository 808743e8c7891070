"""The worker's end of the pipe: settings in its argument, then one JSON line per call and per reply."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NotRequired, Protocol, TypedDict


class Job(TypedDict):
    prompts: list[list[int]]
    max_tokens: int
    temperature: float
    top_p: float
    stop_ids: list[int]  # none means that EOS is ignored
    times_first_token: bool
    # Only the native, transformers and vLLM workers take these.
    lengths: list[int] | None  # for each prompt, in place of `max_tokens`, which is then the greatest
    samples: int  # for each prompt
    logprobs: bool


class Result(TypedDict):
    seconds: float
    lengths: list[int]
    first_token_seconds: float | None
    stopped: NotRequired[bool]  # it ran out of time, so the lengths mean nothing


class Worker(Protocol):
    def version(self) -> str: ...

    def run(self, job: Job) -> Result:
        """It starts with a cold prefix cache."""


def serve(load: Callable[..., Worker]) -> None:
    # Libraries print to stdout, some of them from C++, so the replies get a descriptor of their own.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as replies:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        worker = load(**json.loads(sys.argv[1]))
        for line in sys.stdin:
            call = json.loads(line)
            result: Any = getattr(worker, call["method"])(**call["arguments"])
            print(json.dumps(result), file=replies, flush=True)
