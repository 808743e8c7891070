"""Other engines behind the server: a bare BaseInferEngine, a server, and one inside a larger app."""

from checks import one, wait_until
from fastapi import FastAPI
from scripted import ScriptedEngine
from starlette.testclient import TestClient

from framework import BaseInferEngine, ChatCompletionResponse, ChatCompletionStreamResponse, UsageInfo, load_engine
from framework_scaffolding import ScaffoldingLlm
from framework_server import create_app

CHAT = "/v1/chat/completions"
ASK = {"messages": [{"role": "user", "content": "one two"}]}


class Parrot(BaseInferEngine):
    """It has no info, tokenizer, ids or stats."""

    def __init__(self):
        self.open_streams = self.all_streams = 0
        self.is_broken = False

    def infer(self, *_, **__):
        raise NotImplementedError

    async def infer_async(self, request, config=None):
        if self.is_broken:
            raise RuntimeError("a private detail")
        self.adapter = request.adapter
        text = request.prompt or request.messages[-1]["content"]
        usage = UsageInfo(prompt_tokens=2, completion_tokens=2, total_tokens=4)
        if config.stream:
            return self._stream(text, usage)
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        return ChatCompletionResponse(model="parrot", choices=[choice], usage=usage)

    async def _stream(self, text, usage):
        self.open_streams += 1
        self.all_streams += 1
        try:
            yield ChatCompletionStreamResponse(model="parrot", choices=[{"delta": {"content": text[:3]}}])
            while text == "for ever":
                yield ChatCompletionStreamResponse(model="parrot", choices=[{"delta": {"content": "a" * 100_000}}])
            last = {"delta": {"content": text[3:]}, "finish_reason": "stop"}
            yield ChatCompletionStreamResponse(model="parrot", choices=[last], usage=usage)
        finally:
            self.open_streams -= 1


def test_a_bare_engine_answers_in_text_on_every_route(serve, fits_openai):
    served = serve(Parrot())
    assert served.http.get("/v1/models").json()["data"][0]["id"] == "Parrot"
    fits_openai("CreateChatCompletionResponse", reply := served.post(CHAT, **ASK))
    assert reply["choices"][0]["message"]["content"] == "one two"
    assert [event["choices"][0]["delta"]["content"] for event in served.events(CHAT, **ASK, stream=True)[1:-1]] == [
        "one",
        " two",
    ]
    assert served.post("/v1/completions", prompt="one two", echo=True)["choices"][0]["text"] == "one twoone two"
    assert served.post("/generate", inputs="one two") == {"generated_text": "one two"}
    for reply in (
        served.post("/generate", text="one two"),
        served.events("/generate", text="one two", stream=True)[-2],
    ):
        assert (reply["text"], reply["output_ids"], reply["meta_info"]["completion_tokens"]) == ("one two", None, 2)
    assert [served.http.get(path).status_code for path in ("/health", "/metrics", "/info")] == [200] * 3


def test_a_bare_engine_refuses_what_needs_more_than_text(serve):
    served = serve(Parrot())
    assert "no tokenizer" in served.refusal("/tokenize", 501, prompt="a")
    assert "cannot flush" in served.refusal("/flush_cache", 501)
    assert "token ids" in served.refusal("/generate_stream", 422, inputs="one two")
    assert "logprobs" in served.refusal(CHAT, **ASK, logprobs=True)
    assert "logprobs" in served.refusal(CHAT, **ASK, logprobs=True, stream=True)
    assert served.engine.open_streams == 0


def test_each_api_picks_among_the_operators_adapters(serve):
    served = serve(engine := Parrot(), adapters=["sql", "poems"])
    cards = served.http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [
        ("Parrot", None),
        ("sql", "Parrot"),
        ("poems", "Parrot"),
    ]
    assert (served.post(CHAT, **ASK, model="sql")["model"], engine.adapter) == ("sql", "sql")
    assert (served.post(CHAT, **ASK, model="Parrot")["model"], engine.adapter) == ("Parrot", None)
    served.post("/generate", text="a", lora_path="poems")
    assert engine.adapter == "poems"
    served.post("/generate", inputs="a", parameters={"adapter_id": "sql"})
    assert engine.adapter == "sql"
    assert "two different" in served.refusal(CHAT, **ASK, model="sql", adapter="poems")


def test_a_client_that_never_reads_loses_its_place_at_the_deadline(serve):
    served = serve(engine := Parrot(), request_timeout=0.5)
    with served.open("/v1/completions", prompt="for ever", stream=True):
        wait_until(lambda: engine.all_streams)
        wait_until(lambda: not engine.open_streams and not served.traffic.requests)


def test_health_follows_a_bare_engine_that_breaks_and_mends(serve):
    served = serve(engine := Parrot())
    assert served.http.get("/health_generate").status_code == 200
    engine.is_broken = True
    assert "private" not in served.refusal(CHAT, 500, **ASK)
    assert served.http.get("/health").status_code == 503
    assert served.http.get("/health_generate").status_code == 503
    engine.is_broken = False
    assert served.http.get("/health").status_code == 200


def test_a_server_behind_the_server_keeps_its_near_meanings_listed(serve, served, folder, native):
    with load_engine(folder, "sglang", base_url=served.url) as remote:
        asked = {"max_tokens": 4, "seed": 1, "repetition_penalty": 1.5}
        reply = serve(remote).post(CHAT, **ASK, **asked)
    assert reply["inexact"] == ["repetition_penalty"]
    assert reply["choices"][0]["message"]["content"] == one(native, ASK["messages"], **asked).text


def test_a_controller_answers_as_it_does_in_process(serve, folder):
    options = {"controller": "majority-vote:n=3", "inner_backend": "native", "inner_options": {"threads": 1}}
    with load_engine(folder, "controller", **options) as engine:
        served, own = serve(engine), one(engine, ASK["messages"], max_tokens=6, seed=2)
        reply = served.post(CHAT, **ASK, max_tokens=6, seed=2)
        events = served.events(CHAT, **ASK, max_tokens=6, seed=2, stream=True)
        assert served.http.get("/health").status_code == 200
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]) == (
        own.text,
        own.usage.total_tokens,
    )
    assert "".join(event["choices"][0]["delta"]["content"] for event in events[:-1]) == own.text


def test_our_client_gets_a_controllers_answer_and_cost(serve, native):
    config = {"seed": 2**40, "max_tokens": 6, "temperature": 1}
    with ScaffoldingLlm("best-of-n:n=3", native) as llm, load_engine(llm.info.model, base_url=serve(llm).url) as client:
        ours, theirs = one(client, "Hi", **config), one(llm, "Hi", **config)
    assert (ours.text, ours.usage.total_tokens) == (theirs.text, theirs.usage.total_tokens)


def test_the_app_can_be_mounted_in_another():
    (outer := FastAPI()).mount("/llm", create_app(ScriptedEngine("ok"), api_key="sesame"))
    client = TestClient(outer)
    assert [client.get(path).status_code for path in ("/llm/health", "/llm/v1/models")] == [200, 401]
    reply = client.post(f"/llm{CHAT}", json=ASK, headers={"authorization": "Bearer sesame"})
    assert reply.json()["choices"][0]["message"]["content"] == "ok"
