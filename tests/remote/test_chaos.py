"""A thousand requests through a server that fails in every way, each ending with one right answer or one error."""

import itertools
import random
import threading
from collections import Counter

from checks import is_idle, wait_until
from mock_openai import CHAT
from mock_server import Reply, Reset, event

from framework import EngineError, InferError

REQUESTS = 1000
TIMEOUT = 1.0
FAULTS = {"429": 8, "500": 8, "reset": 8, "stall": 1, "late reset": 8, "late stall": 1, "late end": 4, None: 62}


def text_of(number):
    return f"{number} caf\u00e9 \u6771\u4eac \U0001f980 a\u2028b {number}."


class Chaos:
    """Each attempt's fate follows from the request's number and the attempt's, whatever order they come in."""

    def __init__(self, server):
        self.server, self.attempts, self.dealt, self.lock = server, Counter(), Counter(), threading.Lock()

    def __call__(self, body):
        number = body["messages"][0]["content"].split()[0]
        with self.lock:
            self.attempts[number] += 1
            dice = random.Random(f"{number} {self.attempts[number]}")
            (fault,) = dice.choices(list(FAULTS), list(FAULTS.values()))
            self.dealt[fault] += 1
        if fault in ("429", "500"):
            return Reply({"error": {"message": "busy"}}, int(fault), {"retry-after": "0"} if fault == "429" else {})
        if fault in ("reset", "stall"):
            self.fail(fault)
        reply = self.server.route_v1_chat_completions(body)
        if body["stream"]:
            parts = list(map(event, reply))
            data, answer_ends = b"".join(parts), len(b"".join(parts[:-3]))
        else:
            answer_ends = len(data := event(reply)[len("data: ") : -2])
        kind = "text/event-stream" if body["stream"] else "application/json"
        data = data[: dice.randrange(1, answer_ends)] if fault else data
        return Reply(self.dribble(data, fault), headers={"content-type": kind})

    def dribble(self, data, fault):
        """Cuts inside every character that has several bytes."""
        cuts = [0, *(at for at, byte in enumerate(data) if byte & 0xC0 == 0x80), len(data)]
        yield from (data[start:end] for start, end in itertools.pairwise(cuts))
        if fault in ("late reset", "late stall"):
            self.fail(fault)

    def fail(self, fault):
        if "stall" in fault:
            self.server.closing.wait(3 * TIMEOUT)
        raise Reset


def outcome_of(handle, number):
    parts, endings = [], 0
    try:
        for part in handle:
            parts.append(part.text)
            endings += part.choices[0].finish_reason is not None
    except InferError as error:
        assert endings == 0 and text_of(number).startswith("".join(parts))
        return error
    assert endings == 1 and "".join(parts) == handle.result().text
    return handle.result()


def test_each_request_ends_with_one_answer_or_one_error(hosted, connect):
    hosted.routes[CHAT] = chaos = Chaos(hosted)
    engine = connect(timeout=TIMEOUT, max_retries=3, max_concurrency=24, server="generic")
    handles = {number: engine.submit(text_of(number)) for number in range(0, REQUESTS, 2)}
    # Of the rest, half come whole, and half in streams that nobody sees, since they look for a stop here.
    unseen = {"stop": ".", "include_stop_str_in_output": True}
    numbers = range(1, REQUESTS, 2)
    results = list(engine.infer_iter(map(text_of, numbers), [unseen if number % 4 == 1 else {} for number in numbers]))
    outcomes = [(numbers[index], result) for index, result in results]
    outcomes += [(number, outcome_of(handle, number)) for number, handle in handles.items()]

    assert sorted(number for number, _ in outcomes) == list(range(REQUESTS))
    errors = {number: outcome for number, outcome in outcomes if isinstance(outcome, Exception)}
    for number, outcome in outcomes:
        assert type(outcome) is EngineError if number in errors else outcome.text == text_of(number)
    for number, error in errors.items():
        assert "gave up after 4 attempts" in str(error) or (number in handles and "has begun" in str(error))
    assert chaos.dealt.keys() == FAULTS.keys() and max(chaos.attempts.values()) <= 4
    assert 0 < len(errors) < REQUESTS / 5
    wait_until(lambda: is_idle(engine))
    print(f"{REQUESTS - len(errors)} answers and {len(errors)} errors, through {dict(chaos.dealt)}")
