import pytest
import tiny
from checks import ids, is_idle, one, wait_until
from mock_sglang import MAX_INPUT, MockSGLang
from parity import assert_same_answers, assert_scores_prompt

from framework import EngineError, InferRequest, InvalidRequestError, LoadError, UnsupportedError, load_engine

PNG = b"\x89PNG\r\n\x1a\n"
VISION_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<s>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def start(folder, keep):
    def start(options=(), **flags):
        server = keep(MockSGLang(folder, **flags))
        return server, keep(load_engine(folder, "sglang", base_url=server.url, **dict(options)))

    return start


def edit_replies(server, edit):
    server.routes["/generate"] = lambda body: edit(reply := server.route_generate(body | {"stream": False})) or reply


@pytest.mark.parametrize("incremental", [False, True], ids=["cumulative", "incremental"])
def test_answers_are_a_local_backends(start, reference, incremental):
    _, engine = start(incremental=incremental)
    assert_same_answers(engine, reference, top_logprobs=2, n=2)
    assert_same_answers(engine, reference, frequency_penalty=1.5, logit_bias={tiny.EOS: 50}, min_tokens=5)
    stop = one(reference, "Name a river.", temperature=0, max_tokens=16).choices[0].token_ids[9]
    assert_same_answers(engine, reference, stop_token_ids=[stop], ignore_eos=True, logprobs=True)


def test_the_prompts_logprobs_from_a_start(start, model):
    server, engine = start()
    assert_scores_prompt(engine, model, candidates=2)
    assert {body["logprob_start_len"] for body in server.bodies("/generate")} == {-1, 0, 2}


@pytest.mark.parametrize(
    ("config", "inexact"),
    [
        ({"logprobs": True, "top_p": 0.5}, []),
        ({"logprobs": True, "temperature": 0.5}, ["logprobs"]),
        ({"logprobs": True, "temperature": 0.5, "logprobs_mode": "tempered"}, []),
        ({"logprobs": True, "temperature": 0, "presence_penalty": 1}, ["logprobs"]),
        ({"top_k": 5, "top_p": 0.5}, ["top_p"]),
        ({"repetition_penalty": 1.2}, ["repetition_penalty"]),
    ],
)
def test_an_option_is_inexact_only_where_it_differs(start, config, inexact):
    assert one(start()[1], "Hi", max_tokens=1, **config).inexact == inexact


def test_a_seed_that_would_be_ignored_is_refused_and_none_is_reported(start):
    _, engine = start(deterministic=False)
    with pytest.raises(UnsupportedError, match="--enable-deterministic-inference"):
        one(engine, "Hi", seed=1)
    assert one(engine, "Hi", max_tokens=1).config.seed is None
    assert one(engine, "Hi", max_tokens=1, seed=1, temperature=0).config.seed == 1


def test_the_servers_limits_are_the_engines(start):
    _, engine = start()
    choice = one(engine, ids([5] * (MAX_INPUT - 1)), ignore_eos=True).choices[0]
    assert (len(choice.token_ids), choice.stop_reason) == (5, "max_model_len")
    with pytest.raises(InvalidRequestError, match=f"at most {MAX_INPUT - 1}"):
        one(engine, ids([5] * MAX_INPUT))


def test_images(start):
    server, engine = start({"chat_template": VISION_TEMPLATE, "max_model_len": 30}, images=True)
    request = InferRequest([{"role": "user", "content": "good"}], images=[PNG])
    response, (body,) = one(engine, request), server.bodies("/generate")
    assert body["input_ids"] == [tiny.BOS, *engine.tokenize("good")]
    assert (body["image_data"], response.usage.prompt_tokens) == (request.images, 17)
    with pytest.raises(InvalidRequestError, match="no place for images"):
        one(start(images=True)[1], request)
    with pytest.raises(InvalidRequestError, match="takes no images"):
        one(start()[1], InferRequest(prompt="Hi", images=[PNG]))


def test_cancelling_aborts_by_id_and_a_busy_cache_is_not_flushed(start):
    server, engine = start()
    server.live.add("someone else's")
    with pytest.raises(EngineError, match="Flush cache failed"):
        engine.flush_cache()
    server.live.clear()
    one(engine, "Hi", max_tokens=2)

    def unfinished(body):
        yield next(events := server.route_generate(body))
        wait_until(lambda: server.aborted)
        yield from events

    server.routes["/generate"] = unfinished
    next(stream := iter(engine.submit("Hi", {"ignore_eos": True})))
    stream.close()
    wait_until(lambda: is_idle(engine) and not server.live)
    assert server.aborted == {server.bodies("/generate")[-1]["rid"]}
    engine.flush_cache()
    assert len(server.bodies("/flush_cache")) == 2


@pytest.mark.parametrize(
    ("meta", "kind", "message"),
    [
        ({"finish_reason": {"type": "abort", "message": "out of memory"}}, EngineError, "out of memory"),
        ({"finish_reason": None}, EngineError, "ended before"),
        ({"prompt_tokens": 3}, EngineError, "truncates"),
        ({"completion_tokens": 9}, EngineError, "counted 9"),
        ({"output_token_logprobs": []}, UnsupportedError, "left out the logprobs"),
        ({"input_token_logprobs": []}, UnsupportedError, "left out the prompt's"),
    ],
)
def test_a_reply_that_is_not_what_was_asked_for(start, meta, kind, message):
    server, engine = start({"max_retries": 0})
    edit_replies(server, lambda reply: reply["meta_info"].update(meta))
    config = {"max_tokens": 2, "ignore_eos": True, "logprobs": True, "prompt_logprobs": 0}
    (error,) = engine.infer(["Hi"], config, return_exceptions=True)
    assert type(error) is kind and message in str(error)


def test_a_server_that_stops_short_is_named_as_the_reason(start):
    server, engine = start()
    shorter = lambda body: body | {"sampling_params": body["sampling_params"] | {"max_new_tokens": 2}}  # noqa: E731
    server.routes["/generate"] = lambda body: server.route_generate(shorter(body))
    chunks = list(handle := engine.submit("Hi", {"max_tokens": 9, "ignore_eos": True, "logprobs": True}))
    choice = handle.result().choices[0]
    assert (len(choice.logprobs.content), choice.finish_reason, choice.stop_reason) == (2, "length", "server")
    assert "".join(chunk.text for chunk in chunks) == choice.message.content and chunks[-1].usage.completion_tokens == 2


def test_extra_body_reaches_the_sampling_parameters(start):
    server, engine = start()
    one(engine, "Hi", max_tokens=1, extra_body={"sampling_params": {"regex": "a"}, "priority": 1})
    (body,) = server.bodies("/generate")
    assert (body["sampling_params"]["regex"], body["sampling_params"]["max_new_tokens"], body["priority"]) == (
        "a",
        1,
        1,
    )


def test_the_tokenizer_is_the_servers_or_the_load_fails(folder, keep):
    url = keep(MockSGLang(folder)).url
    assert keep(load_engine("default", "sglang", base_url=url)).info.model == str(folder)
    with pytest.raises(LoadError, match="another tokenizer"):
        load_engine(folder, "sglang", base_url=url, tokenizer=tiny.metaspace_tokenizer())
    with pytest.raises(LoadError, match="tokenizer="):
        load_engine("default", "sglang", base_url=url, trust_remote_code=True)
    with pytest.raises(InvalidRequestError, match="needs base_url"):
        load_engine(folder, "sglang")


@pytest.mark.parametrize("meta", [{"cached_tokens": 1.5}, {"output_top_logprobs": [[[float("inf"), 5, None]]]}])
def test_a_number_that_cannot_be_right_fails_the_request(start, meta):
    server, engine = start()
    edit_replies(server, lambda reply: reply["meta_info"].update(meta))
    with pytest.raises(EngineError, match=r"not a number of tokens|infinite"):
        engine.submit("Hi", {"max_tokens": 1, "temperature": 0, "top_logprobs": 1}).result()


@pytest.mark.parametrize(("version", "longest", "room"), [("0.5.23", MAX_INPUT - 1, 5), ("1.0.1", MAX_INPUT - 4, 6)])
def test_the_context_can_be_filled_beside_slots_for_draft_tokens(start, version, longest, room):
    _, engine = start(version=version, draft_slots=4)
    choice = one(engine, ids([5] * longest), ignore_eos=True).choices[0]
    assert (len(choice.token_ids), choice.stop_reason) == (room, "max_model_len")
    with pytest.raises(InvalidRequestError, match=f"at most {longest}"):
        one(engine, ids([5] * (longest + 1)))


def test_min_p_goes_with_a_seed_from_1_0_on(start):
    assert one(start(version="1.0.1")[1], "Hi", max_tokens=1, min_p=0.1, seed=1).inexact == []
    with pytest.raises(UnsupportedError, match="min_p"):
        start()[1].submit("Hi", {"min_p": 0.1})


def test_a_server_that_gives_raw_logprobs_for_tempered_ones_is_found_out(start):
    server, engine = start()
    server.routes["/generate"] = lambda body: server.route_generate(
        body | {"sampling_params": body["sampling_params"] | {"temperature": 1}}
    )
    with pytest.raises(UnsupportedError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
        engine.submit("Hi", {"logprobs": True, "temperature": 0.5, "logprobs_mode": "tempered"}).result()
