import pytest
from checks import one
from scripted import ScriptedEngine

from framework import Capabilities, UnsupportedError

LIMITED = Capabilities(exact=frozenset({"temperature"}), inexact={"repetition_penalty": "counts the output only"})


def test_an_option_the_backend_lacks_is_refused_before_any_work():
    engine = ScriptedEngine("a", capabilities=LIMITED)
    with pytest.raises(
        UnsupportedError, match=r"request 1: .*cannot do min_p; backends that can: native, .*sglang, transformers, vllm"
    ):
        engine.infer(["Hi", "Hi"], [{"temperature": 0.5}, {"min_p": 0.1}])
    assert engine.generations == []
    assert one(engine, "Hi", min_p=0, top_k=-1).text == "a"
    with pytest.raises(UnsupportedError, match="flush"):
        engine.flush_cache()


def test_a_near_meaning_is_listed_and_warned_of_once(caplog):
    engine = ScriptedEngine("a", capabilities=LIMITED)
    assert [one(engine, "Hi", repetition_penalty=1.2).inexact for _ in range(2)] == [["repetition_penalty"]] * 2
    assert caplog.text.count("counts the output only") == 1
    assert one(engine, "Hi").inexact == []


def test_a_near_meaning_can_be_refused():
    with pytest.raises(UnsupportedError, match="counts the output only"):
        one(ScriptedEngine("a", capabilities=LIMITED, on_inexact="error"), "Hi", repetition_penalty=1.2)
