"""A key goes only where it was meant to, and shows up nowhere."""

import logging
import sys
import traceback

import pytest
from checks import one
from mock_openai import CHAT, MockOpenAI
from mock_server import Reply

from framework import EngineError, InferError, InvalidRequestError
from framework.apps.cli import main
from framework_remote.options import OpenAIOptions

KEY = "sk-made-up-for-this-test"


def keys_seen(server):
    return {seen.headers.get("authorization") for seen in server.seen}


def test_a_key_and_extra_headers_are_sent(hosted, connect, monkeypatch):
    monkeypatch.setenv("MY_KEY", f"{KEY}\r\n")
    one(connect(api_key_env="MY_KEY", extra_headers={"X-Team": "blue"}), "Hi")
    assert keys_seen(hosted) == {f"Bearer {KEY}"}
    assert hosted.seen[-1].headers["x-team"] == "blue"


def test_each_server_can_have_its_own_key(keep, hosted, connect):
    other = keep(MockOpenAI())
    connect(base_url=[hosted.url, other.url], api_key={hosted.url: KEY}).infer(["Hi"] * 4, use_tqdm=False)
    assert (keys_seen(hosted), keys_seen(other)) == ({f"Bearer {KEY}"}, {None})


def test_openais_key_goes_only_to_the_server_it_belongs_to(keep, hosted, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    other = keep(MockOpenAI())
    one(connect(base_url=other.url), "Hi")
    assert OpenAIOptions().key_for("https://api.openai.com/v1").get_secret_value() == KEY
    assert OpenAIOptions().key_for("http://api.openai.com/v1") is None

    monkeypatch.setenv("OPENAI_BASE_URL", f"{hosted.url}/v1")
    one(connect(base_url=None, backend="openai"), "Hi")
    one(connect(base_url=other.url), "Hi")
    assert (keys_seen(hosted), keys_seen(other)) == ({f"Bearer {KEY}"}, {None})
    assert OpenAIOptions().key_for("https://api.openai.com/v1") is None


def test_no_redirect_is_followed_and_no_proxy_sees_a_local_key(keep, hosted, connect, monkeypatch):
    other = keep(MockOpenAI())
    for name, value in {"http_proxy": other.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    hosted.routes[CHAT] = lambda _: Reply(b"", 307, {"location": other.url + CHAT})
    with pytest.raises(EngineError, match="redirect"):
        connect(api_key=KEY).submit("Hi").result()
    assert other.seen == []


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"error": {"message": f"Incorrect API key: {KEY}\x1b[2J"}}, 401),
        Reply({"error": {"message": "x" * 390 + KEY}}, 500),
        Reply(f"<p>Bearer {KEY}".encode()),
        Reply({"choices": [{"finish_reason": KEY}]}),
        Reply({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": KEY}}),
    ],
    ids=["refused", "long", "not JSON", "reason", "unreadable"],
)
@pytest.mark.parametrize("options", [{"api_key": KEY}, {"extra_headers": {"api-key": KEY}}], ids=["key", "header"])
def test_a_key_that_the_server_repeats_is_hidden(hosted, connect, caplog, options, reply):
    hosted.routes[CHAT] = lambda _: reply
    with caplog.at_level(logging.DEBUG), pytest.raises(InferError) as raised:
        (engine := connect(max_retries=1, **options)).submit("Hi").result()
    shown = "".join([*traceback.format_exception(raised.value), caplog.text, repr(engine.info)])
    assert KEY[:8] not in shown and "\x1b" not in str(raised.value)
    assert KEY[:8] not in repr(raised.value.__context__)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": f"{KEY}\nX-Admin: 1"}, "one line"),
        ({"api_key": f"{KEY}\u00e9"}, "ASCII"),
        ({"api_key": [KEY]}, "ASCII"),
        ({"api_key_env": KEY}, "unset"),
        ({"api_key": KEY, "extra_headers": {"Authorization": KEY}}, "only one"),
        ({"api_key": {"http://127.0.0.1:1": KEY}}, "not a base_url"),
        ({"extra_headers": {"X-Key": f"{KEY}\r\nX-Admin: 1"}}, "one line"),
        ({"extra_headers": {f"Authorization: {KEY}": ""}}, "header names"),
        ({"extra_headers": {"Host": KEY}}, "set by the transport"),
        ({"base_url": f"http://me:{KEY}@127.0.0.1:1"}, "no password"),
        ({"base_url": f"http://127.0.0.1:1/v1?key={KEY}"}, "no password or query"),
        ({"base_url": KEY}, "expected a URL"),
        ({"base_url": "localhost:8000"}, "expected a URL"),
        ({"base_url": []}, "at least 1"),
        ({"apikey": KEY}, "did you mean 'api_key'"),
    ],
)
def test_a_bad_option_is_refused_without_being_quoted(hosted, connect, options, message):
    with pytest.raises(InvalidRequestError, match=message) as raised:
        connect(**options)
    assert KEY not in "".join(traceback.format_exception(raised.value)) and hosted.seen == []


def test_the_command_line_prints_no_key(hosted, monkeypatch, capsys, caplog):
    arguments = [
        "run",
        "Hi there",
        "--json",
        "-v",
        "-m",
        "echo",
        "-o",
        f"base_url={hosted.url}",
        "-o",
        f"api_key={KEY}",
    ]
    monkeypatch.setattr(sys, "argv", ["framework-infer", *arguments, "--extra-body", "reasoning_effort=low"])
    with caplog.at_level(logging.DEBUG, "framework"):
        assert main() == 0
    shown = "".join(capsys.readouterr()) + caplog.text
    assert '"content": "Hi there"' in shown and KEY not in shown
    assert hosted.bodies(CHAT)[0]["reasoning_effort"] == "low"
