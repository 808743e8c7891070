import asyncio
import sys
import threading

import pytest
from checks import one, wait_until
from scripted import ScriptedEngine
from tiny import EOS

from framework import (
    EngineError,
    InferError,
    InferStats,
    InvalidRequestError,
    RequestCancelledError,
    ResultTimeoutError,
    compare,
)
from framework.backend import Token
from framework.pipeline.output.message_reader import MessageReader


def test_every_view_gives_the_same_answer():
    handle = ScriptedEngine("good night").submit("Hi")

    async def views():
        return (await handle).text, (await handle.aresult()).text, "".join([chunk.text async for chunk in handle])

    assert handle.finished
    assert {handle.result().text, "".join(chunk.text for chunk in handle), *asyncio.run(views())} == {"good night"}
    assert not handle.cancel()


def test_a_timeout_leaves_the_request_running():
    engine = ScriptedEngine()
    handle = engine.submit("Hi")
    for wait in (lambda: handle.result(0.01), lambda: handle.result(0), lambda: asyncio.run(handle.aresult(0.01))):
        with pytest.raises(ResultTimeoutError) as caught:
            wait()
        assert isinstance(caught.value, TimeoutError) and isinstance(caught.value, InferError)
    assert not handle.finished
    threading.Timer(0.01, engine.generations[0].emit, (0, Token(EOS))).start()
    assert handle.result(30).choices[0].token_ids == [EOS]


def test_cancel_wakes_a_waiter_and_tells_the_backend():
    engine = ScriptedEngine()
    handle = engine.submit("Hi")
    threading.Timer(0.01, handle.cancel).start()
    with pytest.raises(RequestCancelledError):
        handle.result(30)
    assert handle.finished
    assert not engine.generations[0].emit(0, Token(5))


def test_a_failed_stream_gives_its_chunks_and_then_the_error():
    engine = ScriptedEngine([5, 6])
    stream = iter(engine.submit("Hi"))
    engine.generations[0].fail(EngineError("broke"))
    assert [next(stream).choices[0].token_ids for _ in range(2)] == [[5], [6]]
    with pytest.raises(EngineError, match="broke"):
        next(stream)


def break_out(engine):
    handle = engine.submit("Hi")
    for _ in handle:
        break
    return handle


def close_stream(engine):
    stream = one(engine, "Hi", stream=True)
    stream.close()
    assert list(stream) == []
    return stream


def cancel_task(engine):
    async def main():
        task = asyncio.ensure_future(engine.infer_async("Hi"))
        await asyncio.to_thread(wait_until, lambda: engine.generations)
        task.cancel()
        await asyncio.wait([task])
        return task

    return asyncio.run(main())


def close_async_stream(engine):
    async def main():
        stream = await engine.infer_async("Hi", {"stream": True})
        await stream.aclose()
        return stream

    return asyncio.run(main())


def drop_handle(engine):
    engine.submit("Hi")


def drop_unread_stream(engine):
    one(engine, "Hi", stream=True)


@pytest.mark.parametrize(
    "abandon", [break_out, close_stream, cancel_task, close_async_stream, drop_handle, drop_unread_stream]
)
def test_abandoning_a_request_stops_it(abandon):
    engine = ScriptedEngine([5])
    _kept = abandon(engine)
    assert isinstance(engine.generations[0].error, RequestCancelledError)


@pytest.mark.parametrize("stream", [False, True])
def test_metrics_count_each_request_once(stream):
    stats = InferStats()
    for result in ScriptedEngine("good night").infer(["a", "b"], {"stream": stream}, [stats]):
        if stream:
            assert [chunk.usage is not None for chunk in result] == [False, False, True]
    figures = stats.compute()
    assert (figures["num_samples"], figures["num_generated_tokens"], figures["num_cached_tokens"]) == (2, 6, 0)
    assert figures["tokens/s"] == pytest.approx(6 / figures["runtime"])
    assert figures["time_to_first_token"] > 0 and figures["time_between_tokens"] > 0
    stats.reset()
    assert stats.compute()["num_prompt_tokens"] == 0


@pytest.mark.parametrize(
    ("count", "use_tqdm", "shown"), [(2, None, True), (1, None, False), (1, True, True), (2, False, False)]
)
def test_the_progress_bar(capsys, count, use_tqdm, shown):
    ScriptedEngine("a").infer(["Hi"] * count, use_tqdm=use_tqdm)
    output = capsys.readouterr()
    assert (f"{count}/{count}" in output.err, output.out) == (shown, "")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_wake_up_with_no_chunk_does_not_end_a_stream(is_async):
    engine = ScriptedEngine()
    handle = engine.submit("Hi", {"max_tokens": 1})
    (generation,) = engine.generations

    def write():
        wait_until(lambda: generation._token_watchers)
        generation.notify()
        wait_until(lambda: generation._token_watchers or generation.done)
        generation.emit(0, Token(5))

    async def read():
        return [chunk async for chunk in handle]

    (writer := threading.Thread(target=write)).start()
    chunks = asyncio.run(read()) if is_async else list(handle)
    writer.join()
    assert [chunk.choices[0].finish_reason for chunk in chunks] == ["length"]


def test_a_notebooks_interrupt_is_noticed_though_it_wakes_no_loop(monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    engine = ScriptedEngine()

    async def interrupted():
        loop, handle = asyncio.get_running_loop(), engine.submit("Hi")
        with pytest.raises(ResultTimeoutError):
            await handle.aresult(0.01)
        threading.Timer(0.05, loop.call_soon, [asyncio.current_task().cancel]).start()
        loop.call_later(30, overslept.append, True)
        await handle

    overslept = []
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(interrupted(), debug=False)
    assert not overslept and isinstance(engine.generations[0].error, RequestCancelledError)


def test_a_callback_is_called_once_however_late_it_comes():
    handle, calls = ScriptedEngine().submit("Hi"), []
    handle.when_finished(lambda: calls.append("early"))
    assert not calls and handle.cancel()
    handle.when_finished(lambda: calls.append("late"))
    assert calls == ["early", "late"]


def test_a_table_is_not_taken_for_its_column_names():
    table, engine = pytest.importorskip("pandas").DataFrame({"question": ["a", "b", "c"]}), ScriptedEngine("x")
    for call in (
        lambda: engine.infer(table),
        lambda: list(engine.infer_iter(table)),
        lambda: engine.score(table),
        lambda: engine.label_probabilities(table, ["a"]),
        lambda: compare(engine, engine, table),
    ):
        with pytest.raises(InvalidRequestError, match="not a DataFrame; pass one of its columns"):
            call()
    assert len(engine.infer(table["question"], use_tqdm=False)) == 3


def test_a_fault_in_reading_a_reply_fails_that_request_alone(monkeypatch):
    engine = ScriptedEngine("x")
    with monkeypatch.context() as patch:
        patch.setattr(MessageReader, "push", lambda *_, **__: 1 / 0)
        handle = engine.submit("a")
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        handle.result(0)
    assert engine.submit("a").result().text == "x"
