import pytest
import tiny
from checks import ids, one
from mock_tgi import MockTGI
from parity import assert_same_answers, assert_scores_prompt

from framework import EngineError, InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine


@pytest.fixture
def start(folder, keep):
    def start(options=(), **flags):
        server = keep(MockTGI(folder, **flags))
        return server, keep(load_engine(folder, "tgi", base_url=server.url, **dict(options)))

    return start


def test_answers_are_a_local_backends(start, reference):
    server, engine = start()
    assert_same_answers(engine, reference, top_logprobs=2, top_p=0.5, top_k=3)
    assert_same_answers(engine, reference, repetition_penalty=1.7, logprobs=True, logprobs_mode="processed")
    assert server.bodies("/generate") and server.bodies("/generate_stream")


def test_neutral_values_are_left_out_and_the_seed_is_sent(start):
    server, engine = start()
    one(engine, "Hi", max_tokens=1, top_p=1, top_k=0, seed=7)
    one(engine, "Hi", max_tokens=1, top_p=1 - 1e-9, seed=-1)
    first, second = (body["parameters"] for body in server.bodies("/generate"))
    assert first["seed"] == 7 and not first.keys() & {"top_p", "top_k", "repetition_penalty"} and second["top_p"] < 1


def test_a_stop_is_removed_and_there_may_be_more_than_four(start):
    server, engine = start()
    server.routes["/generate_stream"] = lambda _: iter(
        {"token": {"id": each}} for each in engine.tokenize("north; and")
    )
    choice = one(engine, "Hi", stop=[*"12345", ";"]).choices[0]
    assert (choice.message.content, choice.stop_reason) == ("north", ";")


def test_errors_inside_a_stream(start):
    server, engine = start()
    with pytest.raises(InvalidRequestError, match="top_n_tokens"):
        engine.submit("Hi", {"top_logprobs": 6}).result()
    errors = [{"error": "CUDA", "error_type": "generation"}, {"error": "Overloaded", "error_type": "overloaded"}]
    server.routes["/generate_stream"] = lambda _: iter([errors.pop()])
    with pytest.raises(EngineError, match="CUDA"):
        engine.submit("Hi").result()
    assert len(server.bodies("/generate_stream")) == 3


def test_the_prompts_logprobs_come_from_the_prefill_or_not_at_all(start, model):
    assert_scores_prompt(start()[1], model, candidates=0)
    with pytest.raises(UnsupportedError, match="--enable-prefill-logprobs"):
        start(prefill_logprobs=False)[1].submit("Hi", {"prompt_logprobs": 0}).result()


def test_a_templates_bos_is_not_doubled(start):
    tokenizer = tiny.byte_tokenizer(adds_bos=True, template="<s>" + tiny.TEMPLATE)
    server, engine = start({"tokenizer": tokenizer}, tokenizer=tokenizer)
    for request in ("Hi", InferRequest(prompt="Hi"), ids([tiny.BOS, 50])):
        prompt = one(engine, request, max_tokens=1).prompt_token_ids
        assert tokenizer.encode(server.bodies("/generate")[-1]["inputs"]) == prompt and prompt.count(tiny.BOS) == 1
    with pytest.raises(UnsupportedError, match="no text gives"):
        one(engine, ids([50]))


def test_a_prompt_that_the_server_would_read_otherwise_is_refused(start):
    server, engine = start(pipeline="image-text-to-text")
    with pytest.raises(UnsupportedError, match="no text gives"):
        one(engine, ids([*engine.tokenize("go"), *engine.tokenize("od")]))
    with pytest.raises(UnsupportedError, match="for an image"):
        one(engine, "See ![](a.png)")
    assert server.bodies("/generate") == []
    with pytest.raises(LoadError, match="another tokenizer"):
        start(tokenizer=tiny.byte_tokenizer(adds_bos=True))


def test_a_schema_needs_properties_at_its_top(start):
    server, engine = start()
    node = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert one(engine, "Hi", json_schema={"$ref": "#/$defs/node", "$defs": {"node": node}}).parsed == {"a": 1}
    with pytest.raises(UnsupportedError, match="object with properties"):
        engine.submit("Hi", {"json_schema": {"type": "array", "items": node}})
    assert len(server.bodies("/generate") + server.bodies("/generate_stream")) == 1


@pytest.mark.parametrize(("count", "inexact"), [(1024, []), (1025, ["max_tokens"])])
def test_an_answer_that_the_server_had_to_restart_is_flagged(folder, keep, count, inexact):
    server = keep(MockTGI(folder))
    server.routes["/info"] = lambda _: {"model_id": str(folder), "max_total_tokens": 4096}
    server.routes["/generate_stream"] = lambda _: iter([{"token": {"id": 50}}] * 2048)
    engine = keep(load_engine(folder, "tgi", base_url=server.url))
    assert engine.submit("Hi", {"max_tokens": count}).result().inexact == inexact


def test_it_cannot_tell_whether_a_continuation_is_greedy(start):
    assert start()[1].score([("good", " night")])[0].is_greedy is None
