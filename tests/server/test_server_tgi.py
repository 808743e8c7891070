"""TGI's routes, through huggingface_hub's client and against TGI's description."""

import pytest
from checks import ids, one
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from scripted import ScriptedEngine

from framework import Capabilities, InferRequest

GOOD = InferRequest(prompt="good night, river")


def _client(served):
    return InferenceClient(served.url, token="none")


def test_it_is_greedy_unless_asked_to_sample(served, native):
    greedy = one(native, GOOD, temperature=0, max_tokens=8).text
    assert _client(served).text_generation(GOOD.prompt, max_new_tokens=8, seed=1) == greedy
    sampled = _client(served).text_generation(GOOD.prompt, max_new_tokens=8, seed=1, top_k=50, return_full_text=True)
    assert sampled == GOOD.prompt + one(native, GOOD, max_tokens=8, seed=1, top_k=50).text != GOOD.prompt + greedy


def test_details_hold_the_prefill_processed_logprobs_and_the_drawn_seed(served, native):
    reply = _client(served).text_generation(
        GOOD.prompt,
        max_new_tokens=5,
        temperature=0.7,
        top_k=4,
        top_n_tokens=2,
        details=True,
        decoder_input_details=True,
    )
    details, config = reply.details, {"temperature": 0.7, "top_k": 4, "top_logprobs": 2, "prompt_logprobs": 0}
    own = one(native, GOOD, max_tokens=5, seed=details.seed, logprobs_mode="processed", **config)
    written = own.choices[0].logprobs.content
    assert (reply.generated_text, details.generated_tokens) == (own.text, len(written))
    assert [(token.id, token.logprob) for token in details.tokens] == [(e.token_id, e.logprob) for e in written]
    assert [[token["id"] for token in top] for top in details.top_tokens] == [
        [each.token_id for each in entry.top_logprobs] for entry in written
    ]
    assert [(token.id, token.logprob) for token in details.prefill] == [
        (own.prompt_token_ids[0], None),
        *((entry.token_id, entry.logprob) for entry in own.prompt_logprobs[1:]),
    ]
    assert "".join(token.text for token in details.prefill) == GOOD.prompt


@pytest.mark.parametrize("capabilities", [None, Capabilities(exact=frozenset({"temperature"}))], ids=["scored", "bare"])
def test_a_stream_has_an_event_for_each_token_and_keeps_the_stop(serve, capabilities):
    client = _client(serve(ScriptedEngine("né; no", capabilities=capabilities)))
    events = list(client.text_generation("a", stream=True, details=True, stop=[";"]))
    assert [(event.index, event.token.text) for event in events] == [(1, "n"), (2, ""), (3, "é"), (4, ";")]
    assert [event.generated_text for event in events] == [None, None, None, "né;"]
    assert (events[-1].details.finish_reason, events[-1].details.input_length) == ("stop_sequence", 1)
    last = list(client.text_generation("a", stream=True, details=True))[-1]
    assert (last.token.special, last.details.finish_reason, last.generated_text) == (True, "eos_token", "né; no")


def test_best_of_puts_the_likeliest_first(served):
    parameters = {"best_of": 4, "do_sample": True, "max_new_tokens": 4, "details": True, "seed": 5}
    details = served.post("/generate", inputs="good", parameters=parameters)["details"]
    means = [
        sum(token["logprob"] for token in each["tokens"]) / each["generated_tokens"]
        for each in [details, *details["best_of_sequences"]]
    ]
    assert len(set(means)) == 4
    assert means == sorted(means, reverse=True)


def test_truncate_keeps_the_end(served, native):
    own = one(native, ids(native.tokenize(GOOD)[-2:]), temperature=0, max_tokens=5)
    assert _client(served).text_generation(GOOD.prompt, truncate=2, max_new_tokens=5) == own.text


def test_the_hubs_chat_client(served, native):
    hello, client = [{"role": "user", "content": "Hello"}], InferenceClient(base_url=served.url, token="none")
    own = one(native, hello, max_tokens=6, seed=1).text
    assert client.chat_completion(hello, max_tokens=6, seed=1).choices[0].message.content == own
    chunks = client.chat_completion(hello, max_tokens=6, seed=1, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == own


@pytest.mark.parametrize("wish", [{"watermark": True}, {"typical_p": 0.5}, {"adapter_id": "some/repo"}, {"top_p": 2}])
def test_what_cannot_be_honoured_is_a_validation_error(served, wish):
    with pytest.raises(ValidationError, match=next(iter(wish)).removesuffix("_id")):
        _client(served).text_generation("a", **wish)


def test_replies_fit_the_description(served, fits_tgi):
    parameters = {"max_new_tokens": 4, "details": True, "top_n_tokens": 2, "do_sample": True}
    everything = {**parameters, "best_of": 2, "decoder_input_details": True}
    fits_tgi("GenerateResponse", served.post("/generate", inputs="good night", parameters=everything))
    fits_tgi("GenerateResponse", served.post("/", inputs="good", parameters={"max_new_tokens": 1})[0])
    for event in served.events("/generate_stream", inputs="good", parameters=parameters):
        fits_tgi("StreamResponse", event)
    fits_tgi("Info", served.http.get("/info").json())
    fits_tgi("TokenizeResponse", tokens := served.post("/tokenize", inputs="good night"))
    assert [(token["text"], token["start"]) for token in tokens] == [("good", 0), (" night", 4)]
    refused = served.http.post("/generate", json={"inputs": "a", "parameters": {"max_tokens": 1}})
    assert refused.status_code == 422
    fits_tgi("ErrorResponse", refused.json())
