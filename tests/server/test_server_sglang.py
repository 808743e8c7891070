"""SGLang's /generate."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from checks import one, wait_until
from scripted import ScriptedEngine

from framework import InferRequest
from framework.backend import Token

GOOD = InferRequest(prompt="good night, river")
GREEDY = {"temperature": 0, "max_new_tokens": 6}


def test_one_prompt(served, native):
    own = one(native, GOOD, temperature=0, max_tokens=6)
    reply = served.post("/generate", text=GOOD.prompt, sampling_params=GREEDY, rid="mine")
    meta = reply["meta_info"]
    assert (reply["text"], reply["output_ids"]) == (own.text, own.choices[0].token_ids)
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", own.usage.prompt_tokens, 6)
    assert meta["finish_reason"] == {"type": "length", "length": 6}


def test_the_length_is_128_unless_it_is_null(served):
    def length(**sampling):
        reply = served.post("/generate", input_ids=[5], sampling_params={"ignore_eos": True, **sampling})
        return len(reply["output_ids"])

    assert (length(), length(max_new_tokens=None)) == (128, 511)


def test_a_batch_with_parameters_for_each_prompt(served, native):
    sampling = [GREEDY, {"max_new_tokens": 4, "sampling_seed": 3, "top_k": 5, "n": 2}]
    asked = {"text": ["a", "b"], "sampling_params": sampling, "rid": ["x", "y"], "return_logprob": [False, True]}
    expected = [
        *one(native, InferRequest(prompt="a"), temperature=0, max_tokens=6).choices,
        *one(native, InferRequest(prompt="b"), max_tokens=4, seed=3, top_k=5, n=2).choices,
    ]
    whole = served.post("/generate", **asked)
    last = {event["index"]: event for event in served.events("/generate", **asked, stream=True)[:-1]}
    for replies in (whole, [last[index] for index in range(3)]):
        assert [reply["output_ids"] for reply in replies] == [choice.token_ids for choice in expected]
        assert [reply["meta_info"]["id"] for reply in replies] == ["x", "y", "y"]
        assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [False, True, True]


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_come_after_the_temperature_and_the_prompts_are_raw(served, native, stream):
    config = {"temperature": 0.5, "top_k": 3, "max_tokens": 3, "seed": 1, "top_logprobs": 2, "prompt_logprobs": 2}
    own = one(native, GOOD, **config, logprobs_mode="tempered")
    asked = {
        "text": GOOD.prompt,
        "sampling_params": {"temperature": 0.5, "top_k": 3, "max_new_tokens": 3, "sampling_seed": 1},
        "return_logprob": True,
        "logprob_start_len": 1,
        "top_logprobs_num": 2,
        "return_text_in_logprobs": True,
    }
    reply = served.events("/generate", **asked, stream=True)[-2] if stream else served.post("/generate", **asked)

    def triples(entries):
        return [[entry.logprob, entry.token_id, entry.token] for entry in entries]

    meta, written, scored = reply["meta_info"], own.choices[0].logprobs.content, own.prompt_logprobs[2:]
    assert meta["output_token_logprobs"] == triples(written)
    assert meta["output_top_logprobs"] == [triples(entry.top_logprobs) for entry in written]
    assert meta["input_token_logprobs"] == [[None, own.prompt_token_ids[1], " night"], *triples(scored)]
    assert meta["input_top_logprobs"] == [None, *(triples(entry.top_logprobs) for entry in scored)]


def test_a_stream_is_cumulative_and_tells_what_matched(serve):
    served = serve(engine := ScriptedEngine())
    asked = {"text": "a", "sampling_params": {"stop": ";"}, "stream": True}
    with ThreadPoolExecutor() as pool:
        events = pool.submit(served.events, "/generate", **asked)
        wait_until(lambda: engine.generations)
        for token_id in engine.tokenize("ab;"):
            heard = served.app.state.service.health.replies
            engine.generations[0].emit(0, Token(token_id))
            wait_until(lambda heard=heard: served.app.state.service.health.replies > heard)
    *events, done = events.result()
    assert ([event["text"] for event in events], done) == (["a", "ab", "ab"], "[DONE]")
    assert [event["meta_info"]["finish_reason"] for event in events] == [None, None, {"type": "stop", "matched": ";"}]
    assert [event["meta_info"]["prompt_tokens"] for event in events] == [1, 1, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_ends_only_its_own_prompt(serve, stream):
    served = serve(engine := ScriptedEngine(), max_queue=2)
    asked = {"text": ["a", "b"], "rid": ["x", "y"], "sampling_params": {"max_new_tokens": 1}, "stream": stream}
    with ThreadPoolExecutor() as pool:
        replies = pool.submit(served.events if stream else served.post, "/generate", **asked)
        wait_until(lambda: len(engine.generations) == 2)
        first, second = sorted(engine.generations, key=lambda generation: generation.request.id)
        assert served.http.post("/abort_request", json={"rid": "x"}).status_code == 200
        wait_until(lambda: first.done)
        assert not second.done
        second.emit(0, Token(70))
    endings = {reply["meta_info"]["id"]: reply["meta_info"]["finish_reason"] for reply in replies.result()[:2]}
    assert {rid: ending["type"] for rid, ending in endings.items()} == {"x": "abort", "y": "length"}


def test_flush_cache(served):
    def cached():
        return served.post("/generate", input_ids=[9] * 100, sampling_params=GREEDY)["meta_info"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert served.http.post("/flush_cache").status_code == 200
    assert cached() == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input_ids": [5]}, "exactly one"),
        ({"sampling_params": {"max_tokens": 1}}, "sampling_params.max_new_tokens"),
        ({"sampling_params": {"stop_regex": "a"}}, "stop_regex"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "2 prompts"),
        ({"return_logprob": True, "logprob_start_len": 2}, "logprob_start_len"),
        ({"top_logprobs_num": 2}, "return_logprob"),
        ({"lora_path": "/some/path"}, "unknown adapter"),
        ({"custom_logit_processor": "gASV"}, "custom_logit_processor"),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, fields, cause):
    assert cause in served.refusal("/generate", **{"text": "a", **fields})
