"""Cancelling stops the work. Short requests serve as the clock, so the engine's speed does not matter."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from framework.apps.conformance.check import check
from framework.apps.conformance.outcomes import Broken, Unobservable, expect
from framework.apps.conformance.subject import Subject
from framework.contract.errors import UnsupportedError

_LONGEST = 1024
_SHORT = 8
_ATTEMPTS = 5
_ROOM_FOR_PROMPT = 64
_NOTICEABLE_SECONDS = 1.0


@check("Closing a stream stops its work.")
def closing_stops_work(subject: Subject) -> None:
    def start(fields: dict[str, Any]) -> Callable[[], object]:
        stream = subject.stream(subject.prompts[1], **fields)
        next(iter(stream))
        if not hasattr(stream, "close"):
            raise Broken("a stream has no close method")
        close: Callable[[], object] = stream.close
        return close

    _expect_work_to_stop(subject, start)


@check("Cancelling a request stops its work.")
def cancel_stops_work(subject: Subject) -> None:
    subject.require_full("submit")

    def start(fields: dict[str, Any]) -> Callable[[], object]:
        handle = subject.engine.submit(subject.prompts[1], subject.config(**fields))
        chunks = iter(handle)
        next(chunks)
        return lambda: (handle.cancel(), chunks)  # the stream is held, since dropping it would cancel too

    _expect_work_to_stop(subject, start)


def _expect_work_to_stop(subject: Subject, start: Callable[[dict[str, Any]], Callable[[], object]]) -> None:
    length = min((subject.engine.info.max_model_len or _LONGEST) - _ROOM_FOR_PROMPT, _LONGEST)
    if length < 16 * _SHORT:
        raise Unobservable("the context is too short")
    endless = {"ignore_eos": True} if subject.accepts(ignore_eos=True) else {}

    def short_request_seconds() -> float:
        began = monotonic()
        subject.ask(subject.prompts[0], max_tokens=_SHORT, **endless)
        return monotonic() - began

    seen_to_stop = kept_waiting = 0
    # Tried more than once, since a fast engine may finish first, and a busy machine also keeps requests waiting.
    for _ in range(_ATTEMPTS):
        usual, idle_load = short_request_seconds(), _load(subject)
        stop = start({"max_tokens": length, **endless})
        shows_load = _load(subject) > idle_load
        stop()
        # An engine that runs one request at a time finishes the cancelled one first, and only the wait gives it away.
        waited = short_request_seconds()
        if waited > max(usual * length / _SHORT / 8, usual + _NOTICEABLE_SECONDS):
            kept_waiting += 1
            expect(
                kept_waiting < 3, f"afterwards a short request took {waited:.1f} s, not {usual:.1f} s, three times over"
            )
        elif shows_load:
            for _ in range(length // _SHORT // 4):
                if _load(subject) <= idle_load:
                    break
                short_request_seconds()
            else:
                raise Broken(f"{length // 4} tokens later, the engine's stats still showed the request")
            seen_to_stop += 1
        if seen_to_stop == 2:
            return
    if not seen_to_stop:
        raise Unobservable("the engine's stats did not show the request, or it had already finished")


def _load(subject: Subject) -> int:
    try:
        stats = subject.engine.stats()
    except UnsupportedError:
        return 0
    return stats.running + stats.waiting + stats.used_blocks
