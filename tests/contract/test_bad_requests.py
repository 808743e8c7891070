"""One bad request harms no other, and nothing hangs."""

import pytest
import tiny
import torch
from checks import ids, is_idle, one, token_ids, wait_until

from framework import BatchError, EngineError, InferRequest, InferStats, InvalidRequestError, RequestConfig, load_engine
from framework.pipeline.prepare.prompts import PromptEncoder

SHORT = {"max_tokens": 3, "temperature": 0}


@pytest.mark.parametrize(
    ("bad", "config", "message"),
    [
        (ids([5] * 600), {}, "600 tokens.*512"),
        (ids([5] * 512), {}, "no room"),
        ("", {}, "empty"),
        ({"prompt": ""}, {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ([], {}, "at least 1"),
        (None, {}, "NoneType"),
        ({"role": "user", "content": "Hi"}, {}, "list of messages"),
        ("lone \ud800", {}, "not valid Unicode"),
        ({"prompt": "lone \ud800"}, {}, "not valid Unicode"),
        *((ids([5, token_id]), {}, f"prompt holds id {token_id}") for token_id in (-1, tiny.VOCAB, 2**70)),
        *(("Hi", {"logit_bias": {token_id: 1}}, "logit_bias holds") for token_id in (-1, tiny.VOCAB)),
        *(("Hi", {"stop_token_ids": [token_id]}, "stop_token_ids holds") for token_id in (-1, tiny.VOCAB)),
        ("Hi", {"repetition_penalty": 0, "stream": True}, "repetition_penalty"),
        ("Hi", RequestConfig().model_copy(update={"top_p": 7}), "top_p"),
    ],
)
def test_an_invalid_request_is_named_and_the_rest_can_go_on(engine, bad, config, message):
    batch = (["Hi", bad, "Bye"], [SHORT, config, SHORT])
    with pytest.raises(InvalidRequestError, match=f"request 1: .*{message}"):
        engine.infer(*batch)
    assert is_idle(engine)
    first, error, last = engine.infer(*batch, return_exceptions=True)
    assert isinstance(error, InvalidRequestError)
    assert [token_ids(first), token_ids(last)] == [token_ids(one(engine, text, **SHORT)) for text in ("Hi", "Bye")]


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((["a", "b", "c"], [SHORT, SHORT]), {}, "3 requests but 2 configs"),
        ((iter("abc"), iter([SHORT] * 1000)), {}, "ran out"),
        (("Hello",), {}, "list of requests"),
        ((["a"], SHORT, InferStats()), {}, "list of Metric"),
        ((["a"], SHORT, [InferStats]), {}, "list of Metric"),
        ((["a"],), {"return_exception": True}, "did you mean 'return_exceptions'"),
    ],
)
def test_a_bad_call_starts_no_work(engine, arguments, keywords, message):
    with pytest.raises(InvalidRequestError, match=message):
        engine.infer(*arguments, **keywords)
    assert is_idle(engine)


def test_too_large_a_budget_is_clamped_and_the_prompt_kept(engine):
    response = one(engine, ids([5] * 511), max_tokens=5000, min_tokens=100)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (511, 1)
    assert response.choices[0].finish_reason == "length"


@pytest.mark.parametrize("wrap", [str, lambda text: InferRequest(prompt=text)])
def test_a_hopeless_length_is_refused_without_tokenising_it(engine, monkeypatch, wrap):
    lengths, encode = [], PromptEncoder.encode_text
    monkeypatch.setattr(
        PromptEncoder, "encode_text", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    with pytest.raises(InvalidRequestError, match="characters, far more"):
        one(engine, wrap("word " * 1_000_000))
    assert 0 < sum(lengths) < 100_000


def test_nan_logits_fail_that_request_alone(tmp_path, backend):
    model = tiny.random_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[200] = torch.nan
    prefix, config = [5] * 32, SHORT | {"logit_bias": {200: -100}}
    # The bad request computes the prefix that the good one shares, and leaves NaN in blocks that are used again.
    batch = [ids([*prefix, 200]), ids([*prefix, 6])]
    with load_engine(tiny.save(tmp_path, model), backend) as engine:
        with pytest.raises(BatchError, match=r"1 of 2 .*request 0: .*NaN") as caught:
            engine.infer(batch, config)
        error, response = caught.value.results
        assert isinstance(error, EngineError)
        assert is_idle(engine)
        assert token_ids(response) == token_ids(one(engine, batch[1], **config))


def test_an_interrupted_batch_leaves_nothing_behind(engine):
    class Interrupt(InferStats):
        def update(self, response):
            raise KeyboardInterrupt

    configs = [{"max_tokens": 1}] + [{"ignore_eos": True}] * 300
    with pytest.raises(KeyboardInterrupt) as _kept_like_a_notebook_would:
        engine.infer(["Hi"] * 301, configs, [Interrupt()])
    one(engine, "Hello", **SHORT)
    assert is_idle(engine)


def test_a_dead_engine_fails_every_caller_with_the_cause(folder, backend):
    with load_engine(folder, backend) as engine:
        stepper, calls = engine._loop._stepper, []
        run = stepper.run

        def third_call_raises(plan):
            calls.append(plan)
            wait_until(lambda: len(handles) == 4)
            return run(plan) if len(calls) < 3 else 1 / 0

        stepper.run, handles = third_call_raises, []
        for _ in range(4):
            handles.append(engine.submit("Hi", {"ignore_eos": True}))
        for call in [*(handle.result for handle in handles), lambda: one(engine, "Hi"), engine.stats]:
            with pytest.raises(EngineError, match="ZeroDivisionError") as caught:
                call()
            assert isinstance(caught.value.__cause__, ZeroDivisionError)
