import contextlib
import json
import socket
import threading

import httpx2
import jsonschema
import public_data
import pytest
from checks import wait_until

from framework import load_engine
from framework_server import create_app
from framework_server.listening import DrainingServer, bind, url_of


def _strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Served:
    """The server on a loopback port, in a thread."""

    def __init__(self, engine, drain_seconds=0.1, **options):
        self.engine = engine
        self.app = create_app(engine, **options)
        self.traffic = self.app.state.service.traffic
        listener = bind("127.0.0.1", 0)
        listener.listen(512)
        self.url, self.address = url_of(listener), listener.getsockname()
        self.server = DrainingServer(self.app, drain_seconds)
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()
        self.http = httpx2.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        wait_until(lambda: self.server.started)

    def stop(self):
        self.http.close()
        self.server.should_exit = True

    def close(self):
        self.stop()
        self.thread.join()

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return _strict_json(reply.text)

    def refusal(self, path, status=400, **body):
        """The message of an error that has this status."""
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        return error if isinstance(error, str) else error["message"]

    def events(self, path, **body):
        reply = self.http.post(path, json=body)
        assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream"), reply.text
        assert reply.text.isascii()
        events = []
        for block in filter(None, reply.text.split("\n\n")):
            name, _, data = block.rpartition("\n")
            events.append("[DONE]" if data == "data: [DONE]" else _strict_json(data.removeprefix("data: ")))
            assert name == (f"event: {events[-1]['type']}" if path in ("/v1/responses", "/v1/messages") else "")
        return events

    def open(self, path, declared_length=None, receive_buffer=None, **body):
        """A bare connection that has sent the request, for a client that leaves or never reads."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        (connection := socket.socket()).settimeout(60)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(self.address)
        connection.sendall(f"{head}Content-Length: {declared_length or len(data)}\r\n\r\n".encode() + data)
        return connection


@pytest.fixture(scope="session")
def server_class():
    return Served


@pytest.fixture(scope="module")
def stopping():
    """uvicorn takes a few ticks to stop, which the next test need not wait for."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stopping):
    def start(engine, **options):
        served = stopping.enter_context(contextlib.closing(Served(engine, **options)))
        stack.callback(served.stop)
        return served

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def native(folder):
    with load_engine(folder, "native", threads=1, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def served(native):
    with contextlib.closing(Served(native, served_model_name="tiny")) as served:
        yield served


def _with_nulls(schema):
    """Both descriptions use OpenAPI 3.0's `nullable`, which JSON Schema does not have."""
    if isinstance(schema, list):
        return [_with_nulls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {name: _with_nulls(value) for name, value in schema.items()}
    return {"anyOf": [plain, {"type": "null"}]} if schema.get("nullable") is True else plain


def _validator(name, amend=lambda schemas: None):
    schemas = json.loads(public_data.path_or_skip(name).read_text())["components"]["schemas"]
    amend(schemas)
    components = {"schemas": _with_nulls(schemas)}

    def validate(kind, body):
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{kind}", "components": components}).validate(
            body
        )

    return validate


@pytest.fixture(scope="module")
def fits_openai():
    def amend(schemas):
        """OpenAI's own completions break its description with these nulls: mid-stream, and at an echo's start."""
        completion = schemas["CreateCompletionResponse"]["properties"]
        choice = completion["choices"]["items"]["properties"]
        columns = choice["logprobs"]["anyOf"][0]["properties"]
        for part in (choice["finish_reason"], completion["usage"]):
            part["nullable"] = True
        for name in ("token_logprobs", "top_logprobs"):
            columns[name]["prefixItems"] = [{**columns[name]["items"], "nullable": True}]

    return _validator("openai-openapi.json", amend)


@pytest.fixture(scope="module")
def fits_tgi():
    return _validator("tgi/openapi.json")
