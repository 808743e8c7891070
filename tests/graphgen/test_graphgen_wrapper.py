import asyncio
import math

import pytest
import tiny
import torch
from scripted import ScriptedEngine

from framework import Capabilities, EngineError, InvalidRequestError
from framework_graphgen import FrameworkWrapper

HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CHAT = [{"role": "system", "content": "Be brief."}, *HISTORY, {"role": "user", "content": "Is it blue?"}]


@pytest.fixture(scope="module")
def wrapper(folder, backend):
    with FrameworkWrapper(folder, backend=backend, dtype="float32", system_prompt="Be brief.", max_tokens="8") as made:
        yield made


def chat_ids(messages):
    return tiny.byte_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def probabilities(model, ids):
    with torch.inference_mode():
        return model(torch.tensor([ids])).logits[0].softmax(-1)


def left_to_right(model, context, ids):
    rows = probabilities(model, context + ids)[len(context) - 1 :]
    return [float(row[token_id]) for row, token_id in zip(rows, ids, strict=False)]


def test_an_answer_is_greedy_and_goes_through_the_chat_template(wrapper, model):
    ids, history = chat_ids(CHAT), list(HISTORY)
    written = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8, repetition_penalty=1.05)
    expected = tiny.byte_tokenizer().decode(written[0, len(ids) :], skip_special_tokens=True).strip()
    assert asyncio.run(wrapper.generate_answer("Is it blue?", history)) == expected
    assert asyncio.run(wrapper.generate_answer("Is it blue?", ["Hi", "Hello"])) == expected
    assert history == HISTORY


def test_the_first_tokens_candidates_are_those_of_transformers(wrapper, model):
    (token,) = asyncio.run(wrapper.generate_topk_per_token("Is it blue?", HISTORY))
    best = probabilities(model, chat_ids(CHAT))[-1].topk(5)
    assert [each.prob for each in token.top_candidates] == pytest.approx(best.values.tolist(), rel=1e-4)
    assert [each.text for each in token.top_candidates] == [
        tiny.byte_tokenizer().decode(i).strip() for i in best.indices
    ]
    assert (token.text, token.logprob) == (token.top_candidates[0].text, math.log(token.top_candidates[0].prob))


@pytest.mark.parametrize("text", ["good night", "good"])
def test_input_probabilities_run_left_to_right(wrapper, model, text):
    tokens, ids = (
        asyncio.run(FrameworkWrapper(wrapper.engine).generate_inputs_prob(text)),
        wrapper.tokenizer.encode(text),
    )
    assert "".join(token.text for token in tokens) == text
    expected = left_to_right(model, [tiny.BOS], ids[:1]) + left_to_right(model, ids[:1], ids[1:])
    assert [token.prob for token in tokens] == pytest.approx(expected, rel=1e-4)


def test_input_probabilities_follow_the_history(wrapper, model):
    tokens = asyncio.run(wrapper.generate_inputs_prob("good night", HISTORY))
    before = "<|turn|>system: Be brief.</s><|turn|>user: Hi</s><|turn|>assistant: Hello</s><|turn|>user: "
    expected = left_to_right(model, *map(wrapper.tokenizer.encode, (before, "good night")))
    assert [token.prob for token in tokens] == pytest.approx(expected, rel=1e-4)


def test_input_probabilities_follow_a_bos_that_the_tokenizer_adds(folder, model):
    with FrameworkWrapper(tiny.save(folder.parent / "with-bos", model, tiny.byte_tokenizer(adds_bos=True))) as wrapper:
        tokens = asyncio.run(wrapper.generate_inputs_prob("good night"))
        expected = left_to_right(model, [tiny.BOS], wrapper.tokenizer.encode("good night"))
    assert [token.prob for token in tokens] == pytest.approx(expected, rel=1e-4)


def test_shutdown_frees_the_model_until_restart(wrapper):
    before = asyncio.run(wrapper.generate_answer("Hi", max_new_tokens=3))
    wrapper.shutdown()
    with pytest.raises(EngineError, match="closed"):
        asyncio.run(wrapper.generate_answer("Hi"))
    wrapper.restart()
    assert asyncio.run(wrapper.generate_answer("Hi", max_new_tokens=3)) == before


def test_defaults_that_a_server_lacks_are_left_out_and_mistakes_are_refused():
    hosted = ScriptedEngine("<think>hm</think> Yes", capabilities=Capabilities(exact={"temperature", "top_p", "seed"}))
    assert asyncio.run(FrameworkWrapper(hosted).generate_answer("Hi")) == "Yes"
    with pytest.raises(InvalidRequestError, match="did you mean 'temperature'"):
        asyncio.run(FrameworkWrapper(hosted).generate_answer("Hi", temprature=1))
    with pytest.raises(InvalidRequestError, match="dtype is no argument"):
        FrameworkWrapper(hosted, dtype="float32")
    with pytest.raises(EngineError, match="did not return the candidates"):
        asyncio.run(FrameworkWrapper(ScriptedEngine("Yes")).generate_topk_per_token("Hi"))


@pytest.mark.parametrize(
    ("text", "kept"),
    [("a<think>b</think>c<think>d</think>e", "ace"), ("b\n</think>\nc", "c"), ("<think>b</think>", "<think>b</think>")],
)
def test_think_tags_are_filtered(text, kept):
    assert FrameworkWrapper.filter_think_tags(text) == kept
