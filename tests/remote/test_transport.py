"""Retries, timeouts, limits and failover. Waits are only ever bounded from below, so a slow machine passes."""

import asyncio
import gc
import itertools
import threading
import time
from email.utils import formatdate

import pytest
from checks import is_idle, one, wait_until
from mock_openai import CHAT, MockOpenAI, chunk, logprobs_of, whole
from mock_server import Reply, Reset
from server_process import free_port

from framework import AccessError, BatchError, EngineError, InvalidRequestError, LoadError, load_engine
from framework_remote import endpoint, transport
from framework_remote.failures import retry_after_in


def script(server, *replies):
    """Answers with each in turn, and then as usual. Returns the times at which the requests came."""
    waiting, times = list(replies), []

    def route(body):
        times.append(time.monotonic())
        reply = waiting.pop(0) if waiting else server.route_v1_chat_completions
        return reply(body) if callable(reply) else reply

    server.routes[CHAT] = route
    return times


def refusal(status, code=None, **headers):
    return Reply({"error": {"message": "not now", "code": code}}, status, headers)


def reset(_):
    raise Reset


def breaking_stream(_):
    yield chunk(content="one ")
    time.sleep(0.05)  # a reset discards what the client has not read
    raise Reset


def failure(engine, request="Hi", **config):
    (error,) = engine.infer([request], config, return_exceptions=True)
    return error


@pytest.mark.parametrize("fault", [*map(refusal, (408, 429, 500, 502, 503, 529)), reset])
def test_a_transient_failure_is_retried(hosted, connect, fault):
    times = script(hosted, fault, fault)
    assert (one(connect(), "Hi").text, len(times)) == ("Hi", 3)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        *((refusal(status), InvalidRequestError) for status in (400, 413, 422)),
        *((refusal(status), EngineError) for status in (404, 424, 501)),
        *((refusal(status), AccessError) for status in (401, 402, 403)),
        (refusal(403, "content_policy_violation"), InvalidRequestError),
        (refusal(429, "insufficient_quota"), AccessError),
        (refusal(429, **{"retry-after": "86400"}), AccessError),
    ],
    ids=repr,
)
def test_a_lasting_failure_is_sent_once(hosted, connect, fault, kind):
    times = script(hosted, fault)
    error = failure(connect())
    assert (type(error), len(times)) == (kind, 1)
    assert f"{fault.status}: not now" in str(error)


def test_retries_back_off_and_run_out(hosted, connect, monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF", 0.04)
    times = script(hosted, *[refusal(503)] * 9)
    assert "gave up after 4 attempts" in str(failure(connect(max_retries=3)))
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(wait >= least for wait, least in zip(waits, (0.02, 0.04, 0.08), strict=True))


def test_retry_after_holds_back_every_request(hosted, connect):
    times = script(hosted, refusal(429, **{"retry-after": "0.4"}))
    engine = connect()
    first = engine.submit("one")
    wait_until(lambda: engine._worker._transport._replicas[0].retry_at)
    assert (one(engine, "two").text, first.result().text) == ("two", "one")
    assert min(times[1:]) - times[0] >= 0.4


def test_retry_after_also_holds_back_requests_that_wait_for_their_rate(hosted, connect):
    times = script(hosted, refusal(429, **{"retry-after": "1.5"}))
    connect(requests_per_minute=60).infer(["Hi"] * 2, use_tqdm=False)
    assert times[1] - times[0] >= 1.5


def test_retry_after_may_be_a_date_or_nonsense():
    assert 50 < retry_after_in({"retry-after": formatdate(time.time() + 100, usegmt=True)}) <= 100
    assert [retry_after_in({"retry-after": text}) for text in ("-3", "soon", "nan", "")] == [0, None, None, None]


def test_waiting_here_is_not_timed_and_concurrency_is_bounded(hosted, connect):
    script(hosted, *[lambda _: time.sleep(0.1) or whole("ok")] * 30)
    engine = connect(max_concurrency=2, timeout=1, max_retries=0)
    handles = [engine.submit("Hi") for _ in range(30)]
    wait_until(lambda: (stats := engine.stats()).running == 2 and stats.waiting)
    assert [handle.result().text for handle in handles] == ["ok"] * 30
    assert len({seen.port for seen in hosted.seen if seen.path == CHAT}) == 2  # one pooled connection a slot


@pytest.mark.parametrize(
    "reply",
    [
        whole("a", reasoning_content=-1),
        whole("a", tool_calls=[{"id": 3, "function": {"name": "f", "arguments": "{}"}}]),
        whole("a") | {"weight_version": [1]},
    ],
)
def test_a_field_of_the_wrong_type_fails_its_request_alone(hosted, connect, reply):
    script(hosted, reply)
    bad, good = connect(max_concurrency=1).infer(["Hi", "Ho"], use_tqdm=False, return_exceptions=True)
    assert (type(bad), "cannot read" in str(bad), good.text) == (EngineError, True, "Ho")


def test_half_a_surrogate_pair_is_replaced_wherever_it_comes(hosted, connect):
    half = "\ud83d"
    script(hosted, whole("a", logprobs=logprobs_of([half]), reasoning_content=half) | {"note": [half]})
    response = one(connect(), "Hi", logprobs=True)
    choice = response.choices[0]
    assert [choice.logprobs.content[0].token, choice.message.reasoning_content, *response.note] == ["\ufffd"] * 3
    assert response.model_dump_json()


def test_keep_alive_comments_do_not_hide_a_stall(hosted, connect):
    def stalling(_):
        while not hosted.closing.wait(0.02):
            yield b": ping\n\n"

    script(hosted, stalling)
    engine = connect(timeout=1, max_retries=0, server="generic")
    with pytest.raises(EngineError, match="silent for 1 s"):
        engine.submit("Hi").result()


@pytest.mark.parametrize(
    "ending",
    [[], ["[DONE]"], [b'data: {"choices": [{"del'], [{"error": {"message": "gone"}}], [chunk("abort")], None],
    ids=["closed", "done", "cut short", "error", "aborted", "reset"],
)
def test_a_stream_that_drops_is_an_error_and_repeats_nothing(hosted, connect, ending):
    times = script(hosted, breaking_stream if ending is None else iter([chunk(content="one "), *ending]))
    texts = []
    with pytest.raises(EngineError):
        texts.extend(part.text for part in connect().submit("one two"))
    assert (texts, len(times)) == (["one "], 1)


def test_a_dropped_stream_that_nobody_saw_starts_again(hosted, connect):
    times = script(hosted, breaking_stream)
    response = one(connect(), "one two. three", stop=".", include_stop_str_in_output=True)
    assert (response.text, len(times)) == ("one two.", 2)


@pytest.mark.parametrize(
    "reply", [{}, [], {"choices": 3}, {"choices": [{"message": {"content": 3}}]}, b"<html>", whole("a", None)], ids=repr
)
def test_a_malformed_reply_is_an_error(hosted, connect, reply):
    script(hosted, reply)
    assert type(failure(connect(max_retries=0))) is EngineError


def test_a_huge_reply_is_refused(hosted, connect, monkeypatch):
    engine = connect()
    monkeypatch.setattr(endpoint, "MAX_REPLY_BYTES", 1 << 20)
    assert "more than 1 MiB" in str(failure(engine, "x" * (2 << 20)))


def test_requests_keep_to_their_rate(connect):
    engine, start = connect(requests_per_minute=1200), time.monotonic()
    engine.infer(["Hi"] * 7, use_tqdm=False)
    assert time.monotonic() - start >= 6 * 0.05


def test_tokens_keep_to_their_rate_as_the_server_counts_them(hosted, connect):
    script(hosted, whole("long", tokens=400))
    engine, start = connect(tokens_per_minute=60_000), time.monotonic()
    one(engine, "Hi")
    one(engine, "Hi")
    assert time.monotonic() - start >= 0.4
    with pytest.raises(InvalidRequestError, match="above tokens_per_minute"):
        one(engine, "Hi", max_tokens=60_000)


def test_servers_share_the_work_and_cover_for_each_other(keep, hosted, connect):
    other = keep(MockOpenAI())
    engine = connect(base_url=[hosted.url, other.url], max_retries=0)
    for _ in range(10):
        one(engine, "Hi")
    assert len(hosted.bodies(CHAT)) == len(other.bodies(CHAT)) == 5
    other.close()
    assert [response.text for response in engine.infer(["Hi"] * 10, use_tqdm=False)] == ["Hi"] * 10


def test_a_failing_server_is_passed_over(keep, hosted, connect):
    times = script(hosted, *[refusal(500)] * 99)
    engine = connect(base_url=[hosted.url, keep(MockOpenAI()).url], max_retries=1)
    assert [one(engine, "Hi").text for _ in range(6)] == ["Hi"] * 6
    assert len(times) < 3


def test_a_resting_server_is_waited_for_while_the_other_is_down(keep, hosted, connect):
    times, other = script(hosted, refusal(429, **{"retry-after": "0.3"})), keep(MockOpenAI())
    engine = connect(base_url=[hosted.url, other.url], max_retries=2)
    attempts, attempt = [], engine._worker._transport._attempt
    engine._worker._transport._attempt = lambda *given, probing: (
        attempts.append(probing) or attempt(*given, probing=probing)
    )
    other.close()
    assert one(engine, "Hi").text == "Hi"
    assert times[1] - times[0] >= 0.3 and attempts.count(False) <= 4


def test_a_server_that_was_down_joins_only_if_it_is_alike(keep, hosted, connect, caplog):
    port = free_port()
    engine = connect(base_url=[hosted.url, f"http://127.0.0.1:{port}"], max_retries=0)
    assert "going on with the other servers" in caplog.text
    hosted.close()
    late = keep(MockOpenAI(port))
    late.owner = "library"
    assert isinstance(failure(engine), EngineError)
    assert late.bodies(CHAT) == []
    late.owner = hosted.owner
    assert one(engine, "Hi").text == "Hi"


def test_servers_that_differ_or_are_all_down_fail_the_load(keep, hosted, connect):
    other, threads = keep(MockOpenAI()), set(threading.enumerate())
    other.owner = "library"
    with pytest.raises(LoadError, match="its kind is 'ollama', not 'generic'"):
        connect(base_url=[hosted.url, other.url])
    other.close()
    with pytest.raises(LoadError, match=f"cannot reach {other.url}"):
        connect(base_url=other.url)
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("framework")]


def test_a_dead_server_fails_a_long_queue_at_once(hosted, connect, caplog):
    engine = connect(max_concurrency=2, max_retries=2)
    hosted.close()
    with caplog.at_level("INFO", "framework.remote"), pytest.raises(BatchError, match=r"300 of 300.*cannot reach"):
        engine.infer(["Hi"] * 300, use_tqdm=False)
    assert 0 < caplog.text.count("retry 1 of 2") < 5


def endless(server):
    def route(_):
        while not server.closing.wait(0.005):
            yield chunk(content="more ")

    server.routes[CHAT] = route


def test_cancelling_hangs_up_and_sends_nothing_more(hosted, connect):
    endless(hosted)
    engine = connect(max_concurrency=2)
    stream = iter(engine.submit("Hi", {"n": 5}))
    next(stream)
    stream.close()
    wait_until(lambda: is_idle(engine) and hosted.active == 0)
    assert len(hosted.bodies(CHAT)) <= 2


def test_closing_fails_what_is_in_flight(hosted, connect):
    endless(hosted)
    engine = connect(max_concurrency=1)
    handles = [engine.submit("Hi") for _ in range(3)]
    engine.close()
    for call in (*(handle.result for handle in handles), lambda: engine.submit("Hi")):
        with pytest.raises(EngineError, match="closed"):
            call()


def test_dropping_an_engine_ends_its_thread(hosted):
    before = set(threading.enumerate())
    engine = load_engine("echo", base_url=hosted.url)
    one(engine, "Hi")
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "framework-openai")
    del engine
    gc.collect()
    wait_until(lambda: not thread.is_alive())


def test_one_engine_serves_one_loop_after_another(connect):
    engine = connect()
    assert [asyncio.run(engine.infer_async(word)).text for word in "abc"] == ["a", "b", "c"]
