"""What scripts written for ms-swift's engines use, besides `infer` and `infer_async`."""

import pytest
from scripted import ScriptedEngine

from framework import InferRequest, InvalidRequestError, Metric, UnsupportedError

USER, LABEL = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Nile"}


class Texts(Metric):
    def __init__(self):
        self.add_state("count", default=0)
        self.add_state("texts", default_factory=list)

    def update(self, response):
        self.count += 1
        self.texts.append(response.text)

    def compute(self):
        return {"count": self.count, "texts": self.texts}


def test_a_metrics_states_are_its_own_and_are_reset():
    used, unused = Texts(), Texts()
    ScriptedEngine("a").infer(["Hi"], None, [used])
    assert used.compute() == {"count": 1, "texts": ["a"]}
    used.reset()
    assert used.compute() == unused.compute() == {"count": 0, "texts": []}


def test_a_label_is_taken_off_or_warned_of_once(caplog):
    engine, messages = ScriptedEngine("a"), [USER, LABEL]
    engine.infer([InferRequest(messages, continue_final_message=True)])
    assert "remove_response" not in caplog.text
    engine.infer([messages, messages], use_tqdm=False)
    assert caplog.text.count("remove_response") == 1
    assert [InferRequest.remove_response(messages) for _ in range(2)] == ["Nile", None] and messages == [USER]


def test_what_no_backend_takes_may_be_empty():
    engine = ScriptedEngine("a")
    row = {"messages": [USER], "audios": [], "videos": None, "objects": {}}
    assert engine.infer([row], adapter_request=None)[0].text == "a"
    with pytest.raises(UnsupportedError, match="request 0: no backend takes audios"):
        engine.infer([row | {"audios": ["a.wav"]}])
    with pytest.raises(UnsupportedError, match="load_adapter"):
        engine.infer([row], adapter_request=object())


def test_an_engine_that_is_not_strict_returns_its_errors():
    engine = ScriptedEngine("a")
    engine.strict = False
    good, bad = engine.infer(["Hi", ""], use_tqdm=False)
    assert good.text == "a" and isinstance(bad, InvalidRequestError)
    with pytest.raises(InvalidRequestError):
        engine.infer([""], return_exceptions=False)


def test_an_engine_tells_its_model():
    engine = ScriptedEngine("a")
    assert (engine.model_name, engine.max_model_len) == ("script", 256)
    ids = engine.tokenize("Zanzibar")
    assert engine.tokenizer.encode("Zanzibar", add_special_tokens=False) == ids
    engine.tokenizer.add_tokens(["Zanzibar"])
    assert engine.tokenize("Zanzibar") == ids
    assert repr(engine) == "<ScriptedEngine backend=scripted model=script>"
    engine.tokenizer = None  # a plugin's engine may keep its own under this name
    assert engine.infer(["Hi"])[0].text == "a"
