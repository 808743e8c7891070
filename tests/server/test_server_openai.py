"""OpenAI's routes, through the official client and against its description."""

import openai
import pytest
from checks import ids, one
from scripted import ScriptedEngine

from framework import InferRequest, RequestConfig

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"max_tokens": 12, "temperature": 0.9, "seed": 2**60}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's word on /completions


@pytest.fixture(scope="module")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="did you mean 'tiny'"):
        client.chat.completions.create(model="tinny", messages=HELLO)


def test_chat_gives_the_engines_own_bits(client, native):
    more = {"top_k": 40, "min_p": 0.001, "repetition_penalty": 1.2, "logprobs_mode": "processed", "min_tokens": 3}
    asked = {**SAMPLED, "n": 3, "logprobs": True, "top_logprobs": 2, "logit_bias": {"70": 2}}
    expected = one(native, HELLO, **asked, **more)
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, user="u", **asked, extra_body={**more, "return_token_ids": True}
    )
    assert (reply.prompt_token_ids, reply.usage.total_tokens) == (
        expected.prompt_token_ids,
        expected.usage.total_tokens,
    )
    for got, own in zip(reply.choices, expected.choices, strict=True):
        assert (got.message.content, got.token_ids) == (own.message.content, own.token_ids)
        assert got.logprobs.model_dump()["content"] == own.logprobs.model_dump()["content"]


def test_a_stream_joins_to_the_whole_and_ends_with_usage(client, native):
    expected = one(native, HELLO, **SAMPLED, n=2)
    with client.chat.completions.stream(
        model="tiny", messages=HELLO, **SAMPLED, n=2, logprobs=True, stream_options={"include_usage": True}
    ) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert joined.usage.completion_tokens == expected.usage.completion_tokens
    for got, own in zip(joined.choices, expected.choices, strict=True):
        assert (got.message.role, got.message.content) == ("assistant", own.message.content)
        assert got.finish_reason == own.finish_reason
        assert [entry.token_id for entry in got.logprobs.content] == own.token_ids


def test_a_drawn_seed_is_reported_and_repeats_the_answer(served):
    events = served.events(CHAT, messages=HELLO, max_tokens=8, stream=True)
    again = served.post(CHAT, messages=HELLO, max_completion_tokens=8, seed=events[0]["seed"])
    assert (
        "".join(event["choices"][0]["delta"]["content"] for event in events[:-1])
        == (again["choices"][0]["message"]["content"])
    )
    assert served.post(CHAT, messages=HELLO, max_tokens=1)["seed"] != again["seed"]


def test_running_usage_counts_each_chunk(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = served.events(CHAT, messages=HELLO, max_tokens=3, ignore_eos=True, stream=True, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events[:-1]] == [0, 1, 2, 3, 3]
    assert len({event["usage"]["prompt_tokens"] for event in events[:-1]}) == 1


def test_a_returned_message_can_be_sent_back(client, native):
    first = client.chat.completions.create(model="tiny", messages=HELLO, **SAMPLED).choices[0].message
    parts = [{"type": "text", "text": "Go "}, {"type": "text", "text": "on"}]
    history = [{"role": "developer", "content": "Be brief"}, first.model_dump(), {"role": "user", "content": parts}]
    plain = [
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": "Go \non"},
    ]
    reply = client.chat.completions.create(model="tiny", messages=history, **SAMPLED)
    assert reply.choices[0].message.content == one(native, plain, **SAMPLED).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_is_answered_as_infer_answers_it(client, native, stream):
    prompts, asked = ["good night", "a river", "good night"], {**SAMPLED, "n": 2}
    responses = native.infer([InferRequest(prompt=text) for text in prompts], asked, use_tqdm=False)
    expected = [choice.message.content for response in responses for choice in response.choices]
    assert len(set(expected)) == 6
    reply = client.completions.create(model="tiny", prompt=prompts, stream=stream, **asked)
    texts, chunks = [""] * 6, list(reply) if stream else [reply]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    assert texts == expected
    assert chunks[-1].usage.total_tokens == sum(response.usage.total_tokens for response in responses)


def test_echo_scores_a_prompt_of_ids(client, native):
    prompt = native.tokenize("good night, café")
    (expected,) = native.score([(prompt[:1], prompt[1:])])
    reply = client.completions.create(model="tiny", prompt=prompt, echo=True, logprobs=3, max_tokens=0)
    (choice,), logprobs = reply.choices, reply.choices[0].logprobs
    assert (choice.text, reply.usage.completion_tokens) == ("good night, café", 0)
    assert logprobs.token_logprobs == [None, *(token.logprob for token in expected.tokens)]
    assert logprobs.tokens == ["good", " night", ",", " ", "c", "a", "f", "bytes:\\xc3", "bytes:\\xa9"]
    assert logprobs.text_offset == [0, 4, 10, 11, 12, 13, 14, 15, 15]
    assert all(
        len(top) in (3, 4) and token in top
        for token, top in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True)
    )


def test_echo_goes_before_each_choice(served, native):
    own = one(native, InferRequest(prompt="good night"), **SAMPLED, logprobs=True)
    (choice,) = served.post(COMPLETIONS, prompt="good night", echo=True, logprobs=0, **SAMPLED)["choices"]
    assert choice["text"] == "good night" + own.text
    assert choice["logprobs"]["token_logprobs"][2:] == [entry.logprob for entry in own.choices[0].logprobs.content]
    assert choice["logprobs"]["text_offset"][:3] == [0, 4, 10]
    events = served.events(COMPLETIONS, prompt="good night", echo=True, stream=True, **SAMPLED)
    assert "".join(event["choices"][0]["text"] for event in events[:-1]) == choice["text"]


def test_candidates_that_are_parts_of_characters_stay_apart(served):
    (choice,) = served.post(COMPLETIONS, prompt="good", logprobs=200, max_tokens=1, temperature=0)["choices"]
    assert len(choice["logprobs"]["top_logprobs"][0]) == 200


def test_prompt_logprobs_have_vllms_shape(served, native):
    expected = one(native, ids([5, 6, 7]), max_tokens=1, prompt_logprobs=1).prompt_logprobs
    rows = served.post(COMPLETIONS, prompt=[5, 6, 7], max_tokens=1, prompt_logprobs=1)["choices"][0]["prompt_logprobs"]
    best = expected[2].top_logprobs[0]
    assert (rows[0], rows[2]["7"]["logprob"]) == (None, expected[2].logprob)
    assert rows[2][str(best.token_id)] == {"logprob": best.logprob, "rank": 1, "decoded_token": best.token}


def test_replies_fit_the_description(served, fits_openai):
    asked, usage = {**SAMPLED, "n": 2, "top_k": 1, "logprobs_mode": "processed"}, {"include_usage": True}
    chat, completion = {"messages": HELLO, "top_logprobs": 3, **asked}, {"prompt": "good", "logprobs": 3, **asked}
    fits_openai("ListModelsResponse", served.http.get("/v1/models").json())
    fits_openai("CreateChatCompletionResponse", served.post(CHAT, **chat))
    fits_openai("CreateCompletionResponse", served.post(COMPLETIONS, **completion))
    fits_openai("CreateCompletionResponse", served.post(COMPLETIONS, **completion | {"prompt": "a b", "echo": True}))
    for kind, path, body in [
        ("CreateChatCompletionStreamResponse", CHAT, chat),
        ("CreateCompletionResponse", COMPLETIONS, completion),
    ]:
        *events, done = served.events(path, **body, stream=True, stream_options=usage)
        assert (done, events[-1]["choices"]) == ("[DONE]", [])
        for event in events:
            fits_openai(kind, event)
    for reply in (served.http.post(CHAT, json={}), served.http.get("/v1/nothing"), served.http.get(CHAT)):
        fits_openai("ErrorResponse", reply.json())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 0}, "did you mean 'temperature'"),
        ({"temperature": -1}, "temperature"),
        ({"stream": "yes"}, "stream"),
        ({"stream": True, "stream_options": {"include_usgae": True}}, "stream_options.include_usage"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"reasoning_effort": "enormous"}, "reasoning_effort"),
        ({"verbosity": "low"}, "verbosity"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"response_format": {"type": "xml"}}, "xml"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "at most one"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a", "weight": 2}]}, "messages.0.weight"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"messages": [{"role": "user", "content": "word " * 400}]}, "no room"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"extra_body": {"lora_path": "x"}}, "extra_body"),
        ({"logits_processors": ["os.system"]}, "logits_processors"),
        ({"adapter": "some/path"}, "unknown adapter"),
        ({"n": 129}, "--max-n"),
        ({"best_of": 129}, "--max-n"),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, fields, cause):
    assert cause in served.refusal(CHAT, **{"messages": HELLO, "max_tokens": 1, **fields})


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_prompt_in_a_list_is_named_before_any_chunk(served, stream):
    assert served.refusal(COMPLETIONS, prompt=[[5], [99999]], max_tokens=2, stream=stream).startswith("prompt 1: ")


def test_every_config_field_is_taken_or_kept_from_clients(served):
    kept_from_clients = {"extra_body", "logits_processors", "activations", "steering"}
    for name in RequestConfig.model_fields.keys() - kept_from_clients:
        served.post(CHAT, **{"messages": HELLO, name: None, "max_tokens": 1})


def test_line_separators_in_an_answer_do_not_split_an_event(serve):
    events = serve(ScriptedEngine("a\u2028b\x85\n\ndata: [DONE]\n\n")).events(CHAT, messages=HELLO, stream=True)
    assert (
        "".join(event["choices"][0]["delta"]["content"] for event in events[:-1]) == "a\u2028b\x85\n\ndata: [DONE]\n\n"
    )


def test_tokenize_and_detokenize(served, native):
    tokens = served.post("/tokenize", prompt="good night")
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (native.tokenize("good night"), 2, 512)
    assert served.post("/tokenize", messages=HELLO)["tokens"] == native.tokenize(HELLO)
    assert served.post("/detokenize", tokens=[*tokens["tokens"], 1]) == dict.fromkeys(
        ("prompt", "text"), "good night</s>"
    )
    assert "99999" in served.refusal("/detokenize", tokens=[99999])
    assert "limit" in served.refusal("/tokenize", prompt="a" * (2 << 20))
    assert "limit" in served.refusal("/tokenize", messages=[{"role": "user", "content": "a" * (2 << 20)}])
