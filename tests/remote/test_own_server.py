"""Through this project's server, an answer is the one that its engine gives in process."""

import threading

import pytest
from checks import bits, one, wait_until
from steering_cases import CASES, TOOLS_TEMPLATE, Verdict, asking

from framework import InferRequest, InvalidRequestError, load_engine

pytest.importorskip("fastapi")

from framework_server import create_app
from framework_server.listening import DrainingServer, bind, url_of

TEMPLATE = TOOLS_TEMPLATE + "{% if opened %}<think>{% endif %}"
THINKING = {"chat_template_kwargs": {"opened": True}}


@pytest.fixture(scope="module")
def local(folder):
    with load_engine(folder, "native", threads=1, dtype="float32", chat_template=TEMPLATE) as engine:
        yield engine


@pytest.fixture(scope="module")
def url(local):
    (listener := bind("127.0.0.1", 0)).listen()
    server, url = DrainingServer(create_app(local), 0.1), url_of(listener)
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    wait_until(lambda: server.started)
    yield url
    server.should_exit = True
    thread.join()


@pytest.fixture(scope="module")
def remote(folder, url):
    with load_engine(folder, base_url=url, chat_template=TEMPLATE) as engine:
        yield engine


@pytest.mark.parametrize(
    ("request_", "config"),
    [
        ("Hi", {"top_logprobs": 2, "temperature": 3, "top_k": 5, "logprobs_mode": "processed"}),
        ("Hi", {"json_schema": Verdict, "logprobs": True}),
        (asking(tool_choice="required"), {}),
        (asking(), {"choices": ["yes", "no"]}),
        (asking(tool_choice="wait", **THINKING), {"thinking_token_budget": 4, "logprobs": True}),
        (asking(tool_choice="none", **THINKING), {"thinking_token_budget": 4, "regex": "[a-z]{4}"}),
    ],
    ids=["sampled", "schema", "call", "call or answer", "call after thinking", "regex after thinking"],
)
def test_the_same_answer(local, remote, request_, config):
    config = {"seed": 2**63 + 5, "max_tokens": 120, **config}
    assert bits(one(remote, request_, **config)) == bits(one(local, request_, **config))


def test_the_same_scores(local, remote):
    found, expected = (engine.score([("good", " night, all")])[0] for engine in (remote, local))
    assert found == expected and found.weight_version == 0


@pytest.mark.parametrize("case", CASES)
def test_constraints_with_no_tokenizer(folder, url, case):
    with load_engine(folder, base_url=url, tokenizer=False) as engine:
        CASES[case](engine, seed=1)


def test_an_adapter_that_it_lacks_is_a_request_error(remote):
    with pytest.raises(InvalidRequestError, match="no adapter 'nope'"):
        remote.submit(InferRequest(prompt="Hi", adapter="nope")).result()


def test_a_server_whose_engine_gives_no_ids_gets_the_messages(folder, hosted, keep):
    card = {"id": "m", "owned_by": "framework-infer", "root": str(folder), "answers_in_ids": False}
    hosted.routes["/v1/models"] = lambda _: {"data": [card]}
    assert one(keep(load_engine("m", base_url=hosted.url)), "Say this").text == "Say this"


@pytest.mark.parametrize("options", [{"backend": "anthropic"}, {"api": "responses"}], ids=["messages", "responses"])
def test_the_same_answer_on_the_other_apis(folder, local, url, keep, options):
    def seen(response):
        choice = response.choices[0]
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content, calls, choice.finish_reason, response.usage.total_tokens

    engine, config = keep(load_engine(folder, base_url=url, **options)), {"seed": 3, "temperature": 1, "max_tokens": 90}
    forced = asking(tool_choice="walk", cache_salt="me")
    message = one(engine, forced, **config).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "far"}
    second_turn = InferRequest([*forced.messages, message, result], tools=forced.tools, tool_choice="none")
    for request, more in [("Hi", {"max_tokens": 9}), ("Hi", {"json_schema": Verdict}), (forced, {}), (second_turn, {})]:
        expected = seen(one(local, request, **config | more))
        assert seen(one(engine, request, **config | more)) == expected
        assert seen(engine.submit(request, config | more).result()) == expected
