"""An engine with only the two methods of BaseInferEngine, as those built on engines see it."""

from types import SimpleNamespace

import pytest
from echo_engine import EchoEngine
from scripted import ScriptedEngine

from framework import EngineError, EngineStats, InferRequest, InvalidRequestError, RequestConfig, UnsupportedError
from framework.backend import as_engine


def test_only_a_bare_engine_is_wrapped():
    full, wrapped = ScriptedEngine("x"), as_engine(EchoEngine())
    assert as_engine(full) is full and as_engine(wrapped) is wrapped
    with pytest.raises(InvalidRequestError, match="expected a loaded engine, not str"):
        as_engine("gpt2")


def test_requests_reach_it_as_written_and_fail_alone_when_asked():
    def before(text):
        if text == "bad":
            raise EngineError("it broke")

    requests, config = [InferRequest(prompt=text) for text in ("a", "bad", "c")], RequestConfig(regex="a", seed=1)
    engine = as_engine(bare := EchoEngine(before=before))
    first, failed, last = engine.infer(requests, config, return_exceptions=True)
    assert (first.text, str(failed), last.text) == ("a|1", "it broke", "c|1")
    assert bare.seen == [(request, config) for request in requests]
    assert [type(each) for _, each in engine.infer_iter(requests, config)] == [type(first), EngineError, type(last)]
    with pytest.raises(EngineError, match="it broke"):
        engine.infer(requests, config)


def test_what_it_has_is_used_and_what_it_lacks_is_refused():
    class Telling(EchoEngine):
        info = SimpleNamespace(model="mine", dtype="float16", replicas=2)

        def stats(self):
            return EngineStats(running=3)

    engine = as_engine(Telling())
    assert (engine.info.backend, engine.info.model, engine.info.replicas) == ("Telling", "mine", 2)
    assert (engine.stats().running, engine.model_text, engine.capabilities.exact) == (3, None, frozenset())
    for call in (
        engine.flush_cache,
        lambda: engine.submit("a"),
        lambda: engine.score([]),
        lambda: engine.tokenize("a"),
    ):
        with pytest.raises(UnsupportedError, match="the Telling backend"):
            call()
