"""No client harms another, or learns what another has sent."""

import asyncio
import contextlib
import json
import logging
import socket
import threading

import pytest
from checks import wait_until
from scripted import ScriptedEngine
from starlette.testclient import TestClient

from framework import InferRequest, InvalidRequestError, RequestConfig, decoding
from framework.backend import SMALL_TASK, run_in_lane
from framework.pipeline.constraints import compiler
from framework.pipeline.constraints.guide import Guide
from framework_server import connections, create_app, exchange, logs, receiving, sending, traffic, wire
from framework_server.listening import bind

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SECRET = "secret " * 20
SAYS = [{"role": "user", "content": SECRET}]


def _is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1 << 20):
            pass
    return True


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        (CHAT, {"messages": SAYS, "max_tokens": 1}, "cache_salt"),
        (COMPLETIONS, {"prompt": SECRET, "max_tokens": 1}, "prompt_cache_key"),
        ("/v1/responses", {"input": SECRET, "max_tokens": 1, "cache_salt": "shared"}, "prompt_cache_key"),
        ("/v1/messages", {"messages": SAYS, "max_tokens": 1}, "cache_salt"),
        ("/generate", {"text": SECRET, "sampling_params": {"max_new_tokens": 1}}, "cache_salt"),
        ("/generate", {"inputs": SECRET, "parameters": {"max_new_tokens": 1}}, "cache_salt"),
    ],
)
def test_only_clients_with_one_salt_share_a_cache(served, native, path, body, name):
    def cached(salt):
        counter = served.app.state.service.metrics._cached_tokens._value
        before = counter.get()
        served.post(path, **body, **{name: salt})
        return counter.get() > before

    native.flush_cache()
    assert [cached(salt) for salt in ("a", "b", None, "a")] == [False, False, False, True]


@pytest.mark.parametrize(
    "sent",
    [b"", b"POST / HTTP/1.1\r\nHo", b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\nG"],
    ids=["nothing", "half a header", "half of the next"],
)
def test_a_connection_that_sends_no_request_is_closed(served, monkeypatch, sent):
    monkeypatch.setattr(connections, "_FIRST_REQUEST_SECONDS", 0)
    monkeypatch.setattr(connections, "KEEP_ALIVE_SECONDS", 0)
    with socket.create_connection(served.address, timeout=60) as connection:
        connection.sendall(sent)
        assert _is_closed(connection)


def test_idle_connections_give_way_and_busy_ones_stay(serve, monkeypatch):
    monkeypatch.setattr(connections, "_most_connections", lambda _: 4)
    served = serve(engine := ScriptedEngine())
    with contextlib.ExitStack() as stack:
        stack.enter_context(served.open(COMPLETIONS, prompt="a"))
        wait_until(lambda: engine.generations)
        idle = [stack.enter_context(socket.create_connection(served.address, timeout=60)) for _ in range(8)]
        assert all(map(_is_closed, idle[:5]))
        assert served.http.get("/health").status_code == 200
        assert not engine.generations[0].done


def _stall(served, **more):
    """A client that never reads its reply, which is larger than the sockets' buffers."""
    connection = served.open(COMPLETIONS, prompt=["a"] * 4, n=8, request_id="x" * 1000, receive_buffer=2048, **more)
    wait_until(lambda: len(served.engine.generations) == 4)
    return connection


def test_a_client_that_stops_reading_loses_its_place(serve, monkeypatch):
    monkeypatch.setattr(exchange, "_STALLED_SECONDS", 0.05)
    served = serve(ScriptedEngine([70] * 250))
    with _stall(served, stream=True):
        wait_until(lambda: served.traffic.choices == 0)


def test_a_connection_whose_replies_go_unread_is_closed(serve, monkeypatch):
    monkeypatch.setattr(connections, "_UNREAD_SECONDS", 0)
    served = serve(ScriptedEngine("ok"))
    served.app.state.service.store.put("a", {"text": "b" * (16 << 20)}, [])
    with served.open("/version", receive_buffer=2048) as connection:
        connection.sendall(b"GET /v1/responses/resp_a HTTP/1.1\r\nHost: localhost\r\n\r\n")
        wait_until(lambda: served.server.server_state.total_requests)
        wait_until(lambda: not served.server.server_state.connections)


def test_a_list_of_prompts_is_not_tokenised_past_the_first_that_cannot_fit(serve, monkeypatch):
    served, lengths = serve(engine := ScriptedEngine()), []
    monkeypatch.setattr(engine, "tokenize", lambda text: lengths.append(len(text)) or [5] * len(text))
    assert "context" in served.refusal(COMPLETIONS, prompt=["a" * 100_000] * 8, seed=1)
    assert lengths == [16 * 256]


@pytest.mark.parametrize("slow", ["reader", "sender"])
def test_a_slow_client_gives_way_in_a_full_queue(serve, monkeypatch, slow):
    monkeypatch.setattr(exchange, "_STALLED_SECONDS", 3600)
    monkeypatch.setattr(receiving, "_SILENT_SECONDS", 3600)
    monkeypatch.setattr(traffic, "_SLOW_CLIENT_SECONDS", 0.05)
    served = serve(ScriptedEngine([70] * 250), max_queue=32 if slow == "reader" else 1)
    with _stall(served, stream=True) if slow == "reader" else served.open(CHAT, declared_length=100):
        wait_until(lambda: served.traffic.choices == served.traffic.options.max_queue)
        wait_until(lambda: served.http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1}).status_code == 200)


def test_a_repeated_log_line_is_counted_and_not_repeated(monkeypatch):
    def record():
        return logging.LogRecord("uvicorn.error", logging.WARNING, "a.py", 1, "bad request", None, None)

    repeats = logs.RepeatFilter()
    assert sum(repeats.filter(record()) for _ in range(1000)) == 10
    monkeypatch.setattr(logs, "_WINDOW_SECONDS", 0)
    assert repeats.filter(later := record()) and "990" in later.getMessage()


@pytest.mark.parametrize(
    "constraint",
    [{"grammar": 'start: "a" start'}, {"regex": "((a{1000}){1000}){1000}"}, {"regex": "[bc]a{1000000000}"}],
)
def test_a_constraint_that_cannot_be_kept_is_the_clients_error(served, constraint):
    served.refusal(COMPLETIONS, prompt="hi", max_tokens=50, seed=0, **constraint)


def test_the_grammar_cache_is_bounded_by_cost_and_keeps_no_failure(native, monkeypatch):
    compile_here = compiler._compile_here
    monkeypatch.setattr(compiler, "_compile_here", lambda *given: compile_here(*given)._replace(seconds=0.4))
    grammars = compiler.GrammarCompiler(native.preparer.vocabulary, [1])
    for count in range(1, 6):
        grammars.check("regex", f"start: /a{{{count}}}/")
    with pytest.raises(InvalidRequestError, match="forces more than"):
        grammars.check("regex", "start: /a{1000000000}/")
    assert list(grammars._cache._kept) == ["start: /a{4}/", "start: /a{5}/"]


@pytest.mark.parametrize(
    ("path", "name", "count", "status", "cause"),
    [
        (CHAT, "messages", 200_000, 413, "colons and brackets"),
        (CHAT, "messages", 300, 400, "300 messages"),
        ("/v1/responses", "input", 300, 400, "300 messages"),
        ("/v1/messages/count_tokens", "messages", 300, 400, "300 messages"),
    ],
)
def test_a_hopeless_conversation_is_refused_before_its_messages_are_read(serve, path, name, count, status, cause):
    unreadable = {"role": 0, "content": 0}
    assert cause in serve(ScriptedEngine()).refusal(path, status, **{name: [unreadable] * count})


@pytest.mark.parametrize("name", ["stop", "choices", "stop_token_ids", "logit_bias"])
def test_checking_a_huge_value_stops_near_its_first_mistake(name):
    value = dict.fromkeys(range(9000), "a") if name == "logit_bias" else [0.5] * 9000
    with pytest.raises(InvalidRequestError, match=f"^{name}.0: ") as raised:
        RequestConfig(**{name: value})
    assert raised.value.__context__.error_count() <= 1024
    assert RequestConfig(logit_bias={str(i): 1 for i in range(3000)}).logit_bias == dict.fromkeys(range(3000), 1.0)


def test_large_work_holds_up_no_small_request_and_is_dropped_when_its_caller_leaves():
    engine, release, ran = ScriptedEngine("ok"), threading.Event(), []

    async def scenario():
        blocking = [asyncio.create_task(run_in_lane(release.wait, 1 << 30)) for _ in range(64)]
        leaving = asyncio.create_task(run_in_lane(lambda: ran.append("left"), 1 << 30))
        huge = asyncio.create_task(engine.infer_async(InferRequest(prompt="a" * (1 << 21))))
        assert (await engine.infer_async("Hi")).text == "ok"
        assert await run_in_lane(lambda: "medium", SMALL_TASK) == "medium"
        assert not huge.done()
        for task in (leaving, huge):
            task.cancel()
        await asyncio.wait([leaving, huge])
        release.set()
        await asyncio.gather(*blocking)
        await run_in_lane(lambda: ran.append("stayed"), 1 << 30)

    try:
        asyncio.run(asyncio.wait_for(scenario(), 60))
    finally:
        release.set()
    assert ran == ["stayed"]


def test_a_huge_reply_is_written_in_slices_with_the_same_bytes(served, monkeypatch):
    asked = {"prompt": "é" * 40, "max_tokens": 30, "logprobs": 20, "prompt_logprobs": 20, "seed": 1}

    def ask():
        return served.post(COMPLETIONS, **asked)["choices"], served.events(COMPLETIONS, **asked, stream=True)[-2][
            "choices"
        ]

    usual = ask()
    for module, name, value in [
        (wire, "_HUGE_BYTES", 1),
        (wire, "_STRINGS_AT_ONCE", 99),
        (sending, "SLICE_BYTES", 999),
    ]:
        monkeypatch.setattr(module, name, value)
    assert json.dumps(ask()) == json.dumps(usual)


def test_an_address_beyond_loopback_needs_a_key_or_the_waiver():
    """Nothing is bound, and the test client calls the app in process."""
    with pytest.raises(InvalidRequestError, match=r"--api-key.*--no-api-key"):
        bind("0.0.0.0", 0)
    for options, status in [({}, 403), ({"no_api_key": True}, 200), ({"api_key": "k"}, 200)]:
        client = TestClient(create_app(ScriptedEngine(), **options), base_url="http://192.0.2.1")
        assert client.get("/v1/models", headers={"x-api-key": "k"}).status_code == status


def test_once_one_choices_mask_is_slow_the_others_leave_the_engines_thread(served, monkeypatch):
    threads, advance = [], Guide.advance
    monkeypatch.setattr(decoding, "_QUICK_SECONDS", -1)
    monkeypatch.setattr(
        Guide, "advance", lambda *given: threads.append(threading.current_thread().name) or advance(*given)
    )
    served.post(COMPLETIONS, prompt="a", regex="[ab]{9}", n=8, max_tokens=2)
    assert threads[1:] == ["framework-grammar"] * 7
