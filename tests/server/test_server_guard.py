"""Who may ask, and how much."""

import json

import pytest
from checks import wait_until
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scripted import ScriptedEngine

from framework import InvalidRequestError
from framework_server import create_app

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "Hi"}]}
JSON = {"content-type": "application/json"}


def test_a_key_guards_every_route_but_health(serve):
    served = serve(engine := ScriptedEngine("ok"), api_key="sesame")
    routes = [(min(route.methods), route.path) for route in served.app.routes if route.path != "/health"]
    assert len(routes) > 15
    for method, path in [*routes, ("GET", "/nothing"), ("GET", "/health/"), ("GET", "/health/%2e%2e/metrics")]:
        for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "Basic sesame"}):
            assert served.http.request(method, path, json=ASK, headers=headers).status_code == 401, path
    assert served.http.get("/metrics", headers={"authorization": "Bearer é".encode()}).status_code == 401
    assert not engine.generations
    assert served.http.get("/health").status_code == 200
    assert served.http.post(CHAT, json=ASK, headers={"authorization": "bearer sesame"}).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:8000"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "Models.Example:443"}, 200),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost.rebound.example"}, 403),
        ({"origin": "https://page.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"sec-fetch-site": "same-site", "origin": "http://localhost:3000"}, 200),
        ({"content-type": "text/plain"}, 415),
        ({"content-type": "application/json; charset=utf-8"}, 200),
    ],
)
def test_with_no_key_web_pages_are_kept_out(serve, headers, status):
    served = serve(ScriptedEngine("ok"), allowed_hosts=["models.example"], allowed_origins=["http://localhost:3000"])
    assert served.http.post(CHAT, json=ASK, headers=headers).status_code == status


def test_an_allowed_page_passes_its_preflight_without_the_key(serve):
    served = serve(ScriptedEngine("ok"), api_key="sesame", allowed_origins=["http://localhost:3000"])
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    for origin, status in [("http://localhost:3000", 200), ("https://page.example", 400)]:
        assert served.http.options(CHAT, headers={"origin": origin, **asks}).status_code == status


def test_a_large_body_is_refused_unread_or_as_it_grows(serve):
    served = serve(ScriptedEngine("ok"), max_body_bytes=1000)
    with served.open(CHAT, declared_length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert served.http.post(CHAT, content=iter([b" " * 600] * 2), headers=JSON).status_code == 413
    assert served.http.post("/tokenize", json={"prompt": "a" * 1000}).status_code == 413
    assert (served.traffic.size, served.traffic.choices) == (0, 0)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not readable JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        (b'{"prompt": "\\ud800"}', 400, "not readable JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not readable JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', 400, "finite"),
        (b'{"prompt": "a", "seed": ' + b"9" * 9000 + b"}", 400, ""),
        (b'{"metadata":' + b"[" * 202 + b"]" * 202 + b"}", 400, "200 levels"),
        (b"[" * 100_000, 400, "200 levels"),
        (b'{"prompt":[' + b"[]," * 2_100_000 + b"[]]}", 413, "brackets"),
    ],
    ids=range(10),
)
def test_a_bad_body_is_explained(served, body, status, cause):
    reply = served.http.post("/v1/completions", content=body, headers=JSON)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_a_body_may_have_a_bom_and_nest_up_to_the_limit(served):
    body = b'\xef\xbb\xbf{"prompt":"a","max_tokens":1,"metadata":' + b"[" * 199 + b"]" * 199 + b"}"
    assert served.http.post("/v1/completions", content=body, headers=JSON).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {**ASK, "n": 2, "max_tokens": 100, "top_logprobs": 8}),
        (CHAT, {**ASK, "min_tokens": 200, "top_logprobs": 8, "stream": True}),
        (CHAT, {**ASK, "max_tokens": 2, "return_hidden_states": True}),
        ("/v1/completions", {"prompt": [[5] * 100] * 2, "max_tokens": 0, "echo": True, "logprobs": 8}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 200, "top_logprobs": 8}),
        ("/generate", {"text": ["a", "b"], "return_logprob": True, "top_logprobs_num": 8}),
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 200, "top_n_tokens": 8, "details": True}}),
    ],
)
def test_a_reply_that_could_be_too_large_is_refused_before_any_work(serve, path, body):
    served = serve(engine := ScriptedEngine("ok"), max_reply_bytes=100_000)
    assert "--max-reply-bytes" in served.refusal(path, 422 if "inputs" in body else 400, **body)
    assert not engine.generations


def test_hidden_states_count_at_the_models_own_width(serve, native, model):
    served, asked = serve(native, max_reply_bytes=20_000), {**ASK, "return_hidden_states": True, "ignore_eos": True}
    reply = served.http.post(CHAT, json=asked)
    assert len(reply.json()["choices"][0]["hidden_states"]) == 20_000 // (4 + 20 * model.config.hidden_size)
    assert 15_000 < len(reply.content) < 25_000


def test_an_unset_length_ends_where_the_reply_is_full(serve, native):
    served = serve(native, max_reply_bytes=20_000)
    reply = served.http.post(CHAT, json={**ASK, "n": 2, "ignore_eos": True, "top_logprobs": 8})
    assert [choice["finish_reason"] for choice in reply.json()["choices"]] == ["length"] * 2
    assert 15_000 < len(reply.content) < 25_000
    plain = served.post("/v1/completions", prompt=[5] * 500, ignore_eos=True)
    assert plain["usage"]["total_tokens"] == native.info.max_model_len


def test_a_small_body_is_not_multiplied(serve):
    served, ids = serve(ScriptedEngine("ok"), max_body_bytes=10_000), {"stop_token_ids": [5] * 1000}
    assert "request_id" in served.refusal(CHAT, **ASK, request_id="x" * 1025)
    assert "each of 8 prompts" in served.refusal("/v1/completions", 413, prompt=["a"] * 8, **ids)
    assert "each of 8 prompts" in served.refusal("/generate", 413, text=["a"] * 8, sampling_params=ids)
    assert len(served.post("/v1/completions", prompt=["a"] * 2, **ids)["choices"]) == 2


def test_text_in_a_tool_counts_whatever_its_key(served):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"images": "a" * (1 << 20)}}}
    assert "characters" in served.refusal("/tokenize", **ASK, tools=[tool])


def test_a_full_queue_refuses_until_there_is_room(serve):
    served = serve(engine := ScriptedEngine(), max_queue=4)
    assert "--max-queue" in served.refusal("/v1/completions", prompt=["a", "b"], n=3)
    with served.open(CHAT, **ASK, n=3):
        wait_until(lambda: engine.generations)
        reply = served.http.post(CHAT, json={**ASK, "n": 2})
        assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        with served.open(CHAT, **ASK):
            wait_until(lambda: len(engine.generations) == 2)
            assert served.http.post("/generate", json={"inputs": "a"}).json()["error_type"] == "overloaded"
            assert served.http.get("/health").status_code == 200
    wait_until(lambda: served.traffic.choices == 0)
    engine.script = [70, 1]
    assert len(served.post(CHAT, **ASK, n=4)["choices"]) == 4


_SHAPES = {
    CHAT: (ASK, "messages tools tool_choice response_format structured_outputs stop logit_bias images model n seed"),
    "/v1/completions": ({"prompt": "a", "echo": True}, "prompt logprobs stream_options json_schema prompt_logprobs"),
    "/v1/responses": (
        {"input": "a"},
        "input tools tool_choice text reasoning instructions previous_response_id include",
    ),
    "/v1/messages": (ASK, "messages system tools tool_choice thinking output_config stop_sequences"),
    "/generate": ({"text": ["a"]}, "text input_ids sampling_params rid image_data logprob_start_len return_logprob"),
    "/generate_stream": ({"inputs": "a"}, "inputs parameters stream"),
    "/tokenize": ({"prompt": "a"}, "prompt inputs messages"),
    "/detokenize": ({"tokens": [5]}, "tokens model"),
}
_WORDS = st.sampled_from(
    [
        *("", "a", "user", "role", "content", "type", "text", "image_url", "url", "json", "json_schema", "schema"),
        *("value", "regex", "function", "name", "grammar", "n", "stop", "top_k", "truncate", "best_of", "tool_calls"),
        *("id", "format", "source", "image", "tool_result", "allowed_tools", "reasoning", "assistant", "effort"),
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 2, 0.5, 2**70]) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("path", _SHAPES)
def test_no_value_of_a_field_is_a_server_error(serve, path):
    served, (plain, names) = serve(ScriptedEngine("ok")), _SHAPES[path]

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(names.split()), _VALUES)
    def ask(name, value):
        reply = served.http.post(path, content=json.dumps({**plain, name: value}), headers=JSON)
        assert reply.status_code in (200, 400, 404, 422), reply.text

    ask()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": ""}, "api_key: a key is printable"),
        ({"api_key": "top secret"}, "api_key: a key is printable ASCII with no spaces, and is not empty$"),
        ({"max_queu": 1}, "did you mean 'max_queue'"),
        ({"max_n": 0}, "max_n"),
        ({"image_hosts": ["https://images.example/"]}, "image_hosts"),
        ({"image_hosts": "images.example"}, "image_hosts: input should be a list"),
        ({"image_dirs": ["no/such/folder"]}, "not a folder"),
        ({"adapters": ["script"]}, "the model's name"),
    ],
)
def test_a_bad_option_is_explained(options, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        create_app(ScriptedEngine(), **options)


def test_an_adapter_must_have_been_loaded(native):
    with pytest.raises(InvalidRequestError, match="no adapter 'sql'"):
        create_app(native, adapters=["sql"])
