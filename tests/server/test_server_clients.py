"""The requests of GraphGen (2026-05-19) and of ms-swift's InferClient (4.6.0), and what each reads of the reply."""

import asyncio
import math

import aiohttp
import openai
import pytest
import torch
from checks import one

CHAT = "/v1/chat/completions"
STATEMENT = [{"role": "user", "content": "Is the river blue? Yes or no."}]
# What both of GraphGen's clients send. Its max_tokens is above most small models' context.
GRAPHGEN = {"model": "tiny", "messages": STATEMENT, "temperature": 0.0, "top_p": 0.95, "max_tokens": 4096}


async def _as_http_api(url, body):
    async with (
        aiohttp.ClientSession(headers={"Authorization": "Bearer sesame"}) as session,
        session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply,
    ):
        return await reply.json()


async def _as_openai_api(url, body):
    async with openai.AsyncOpenAI(api_key="sesame", base_url=f"{url}/v1") as client:
        return (await client.chat.completions.create(**body)).model_dump()


@pytest.fixture(params=[_as_http_api, _as_openai_api], ids=["http_api", "openai_api"])
def graphgen(request, serve, native):
    url = serve(native, served_model_name="tiny", api_key="sesame").url
    return lambda **fields: asyncio.run(request.param(url, GRAPHGEN | fields))


def test_graphgen_generates_an_answer(graphgen, native):
    own = one(native, STATEMENT, temperature=0)
    reply = graphgen(seed="42")  # its options come from the environment, so a seed is text
    assert reply["choices"][0]["message"]["content"] == own.text
    assert [reply["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")] == [
        own.usage.prompt_tokens,
        own.usage.completion_tokens,
        own.usage.total_tokens,
    ]


def test_graphgen_judges_by_the_models_own_probabilities(graphgen, native, model):
    (first,) = graphgen(max_tokens=1, logprobs=True, top_logprobs=5)["choices"][0]["logprobs"]["content"]
    with torch.no_grad():
        best = model(torch.tensor([native.tokenize(STATEMENT)])).logits[0, -1].softmax(-1).topk(5)
    assert [each["token"] for each in first["top_logprobs"]] == [native.detokenize([i]) for i in best.indices.tolist()]
    assert [math.exp(each["logprob"]) for each in first["top_logprobs"]] == pytest.approx(
        best.values.tolist(), rel=1e-3
    )


def test_graphgens_json_mode_starts_an_object(graphgen):
    reply = graphgen(max_tokens=8, response_format={"type": "json_object"})
    assert reply["choices"][0]["message"]["content"].startswith("{")


def test_swift_gets_details_a_streams_usage_and_errors_where_it_looks(served, native):
    asked = {"model": "tiny", "messages": STATEMENT, "max_tokens": 5, "seed": 1, "top_k": -1}
    own = one(native, STATEMENT, max_tokens=5, seed=1, prompt_logprobs=0)
    reply = served.post(CHAT, **asked, return_details=True, prompt_logprobs=0, logprobs=True)
    assert all(isinstance(value, list) for value in reply["choices"][0]["logprobs"].values())
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (
        own.prompt_token_ids,
        own.choices[0].token_ids,
    )
    assert reply["prompt_logprobs"][1][str(own.prompt_token_ids[1])]["logprob"] == own.prompt_logprobs[1].logprob
    *_, last, _ = served.events(CHAT, **asked, stream=True)
    assert last["choices"][0]["finish_reason"] and last["usage"]["total_tokens"] == own.usage.total_tokens
    error = served.http.post(CHAT, json={**asked, "audios": ["a.wav"]}).json()
    assert (error["object"], "audios" in error["message"]) == ("error", True)
