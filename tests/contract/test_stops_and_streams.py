import asyncio

import pytest
import tiny
import torch
from checks import ids, is_idle, one, wait_until
from scripted import ScriptedEngine

from framework import load_engine

COMMA = tiny.byte_tokenizer().convert_tokens_to_ids(",")


@pytest.mark.parametrize(
    ("config", "text", "length", "finish_reason", "stop_reason"),
    [
        ({"logit_bias": {tiny.EOS: 100}}, "", 1, "stop", None),
        ({"logit_bias": {tiny.EOS: 100}, "ignore_eos": True}, "", 6, "length", None),
        ({"logit_bias": {tiny.EOS: 200, COMMA: 100}, "min_tokens": 3}, ",,,", 4, "stop", None),
        ({"stop_token_ids": [COMMA]}, "", 1, "stop", COMMA),
        ({"stop_token_ids": [COMMA], "include_stop_str_in_output": True}, ",", 1, "stop", COMMA),
        ({"stop": ",,"}, "", 2, "stop", ",,"),
        ({"stop": ",", "min_tokens": 5}, ",,,,,", 6, "stop", ","),
        ({"stop": ",,,,,,;"}, ",,,,,,", 6, "length", None),
        ({"stop": "<|turn|>", "logit_bias": {tiny.USER: 100}}, "", 1, "stop", "<|turn|>"),
        ({"stop": "</s>", "logit_bias": {tiny.EOS: 100}, "ignore_eos": True}, "", 1, "stop", "</s>"),
        ({"stop": "<|turn|>", "logit_bias": {tiny.USER: 100}, "min_tokens": 2}, "", 3, "stop", "<|turn|>"),
        ({"stop": "turn", "logit_bias": {tiny.USER: 100}}, "", 6, "length", None),
    ],
)
def test_each_way_to_end(engine, config, text, length, finish_reason, stop_reason):
    response = one(engine, "Hi", **{"logit_bias": {COMMA: 100}, "max_tokens": 6, "logprobs": True} | config)
    choice = response.choices[0]
    assert (response.text, choice.finish_reason, choice.stop_reason) == (text, finish_reason, stop_reason)
    assert len(choice.token_ids) == len(choice.logprobs.content) == response.usage.completion_tokens == length
    assert is_idle(engine)


@pytest.mark.parametrize(
    ("written", "config", "text"),
    [
        ("a<|turn|>b<|turn|>user: c", {"stop": "<|turn|>user"}, "ab"),
        ("a<|turn|>us", {"stop": "<|turn|>user"}, "aus"),
        ("a<|turn|>b", {"stop": "<|turn|>", "include_stop_str_in_output": True}, "a<|turn|>"),
        ("<think>a<|turn|>b</think>c<|turn|>d", {"stop": "<|turn|>"}, "c"),
    ],
)
def test_a_special_token_counts_towards_a_stop_string_and_is_otherwise_skipped(written, config, text):
    engine = ScriptedEngine(written)
    assert one(engine, "Hi", **config).text == "".join(c.text for c in one(engine, "Hi", stream=True, **config)) == text


def test_a_beam_ends_at_a_special_token_that_is_a_stop_string(tmp_path, model):
    tokenizer, prompt = tiny.byte_tokenizer(), [5, 6, 7]
    best = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    tokenizer.add_special_tokens({"extra_special_tokens": [stop := tokenizer.convert_ids_to_tokens(best)]})
    with load_engine(tiny.save(tmp_path, model, tokenizer)) as engine:
        choice = one(engine, ids(prompt), num_beams=2, max_tokens=3, stop=stop, length_penalty=0).choices[0]
    assert (choice.token_ids, choice.stop_reason) == ([best], stop)


@pytest.mark.parametrize("generation_config", ["auto", "neutral"])
def test_every_eos_id_of_the_tokenizer_and_the_config_stops(tmp_path, backend, generation_config):
    folder = tiny.save(tmp_path, generation={"eos_token_id": [tiny.BOS, COMMA]})
    with load_engine(folder, backend, generation_config=generation_config) as engine:
        for eos in (tiny.BOS, tiny.EOS, COMMA):
            choice = one(engine, "Hi", logit_bias={eos: 100}, max_tokens=5).choices[0]
            assert (choice.token_ids, choice.finish_reason) == ([eos], "stop")


def test_streams_join_to_the_response_for_each_choice(engine):
    config = {"n": 3, "seed": 2, "stop": ["e", "ig"], "max_tokens": 40, "top_logprobs": 2}

    async def read():
        return [chunk async for chunk in await engine.infer_async("Hi", config | {"stream": True})]

    response = one(engine, "Hi", **config)
    for chunks in (list(one(engine, "Hi", stream=True, **config)), asyncio.run(read())):
        assert chunks[-1].usage.completion_tokens == response.usage.completion_tokens
        for choice in response.choices:
            parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
            assert "".join(part.delta.content for part in parts) == choice.message.content
            assert [token for part in parts for token in part.token_ids] == choice.token_ids
            assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_results_keep_the_order_of_the_requests(engine):
    responses = engine.infer(["a", "b"] * 6, [{"max_tokens": 12 - index, "ignore_eos": True} for index in range(12)])
    assert [response.usage.completion_tokens for response in responses] == list(range(12, 0, -1))


def test_a_short_stream_ends_while_a_long_one_is_unread(engine):
    configs = [{"stream": True, "max_tokens": count, "ignore_eos": True} for count in (30, 2)]
    long, short = engine.infer(["a", "b"], configs)
    assert (len(list(short)), len(list(long))) == (2, 30)


def test_closed_streams_free_the_engine_whether_queued_or_running(folder, backend):
    with load_engine(folder, backend, max_num_seqs=4) as engine:
        streams = engine.infer([ids(tiny.random_ids(40))] * 50, {"stream": True, "n": 4, "ignore_eos": True})
        next(streams[0])
        assert engine.stats().waiting > 0
        for stream in streams:
            stream.close()
        one(engine, "Hi", max_tokens=1)
        assert is_idle(engine)


def test_infer_iter_reads_lazily_and_reports_each_row(engine):
    read = []

    def rows():
        for index in range(10**9):
            read.append(index)
            yield "" if index == 2 else f"row {index}"

    results = {}
    for index, result in engine.infer_iter(rows(), {"max_tokens": 3}, max_in_flight=4):
        results[index] = result
        assert len(read) - len(results) < 4
        if len(results) == 12:
            break
    assert "empty" in str(results.pop(2))
    assert all(f"row {index}<" in engine.detokenize(result.prompt_token_ids) for index, result in results.items())
    wait_until(lambda: is_idle(engine))


def test_infer_iter_hands_over_its_work_before_the_inputs_error(engine):
    def rows():
        yield from ("a", "b")
        raise OSError("the file went away")

    done = []
    with pytest.raises(OSError, match="went away"):
        for index, _ in engine.infer_iter(rows(), {"max_tokens": 30}):
            done.append(index)
    assert sorted(done) == [0, 1]
