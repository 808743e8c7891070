"""Prepared once, with one set of defaults."""

import asyncio
import copy

import pytest
import tiny
from checks import bits, ids, one, token_ids

from framework import InferRequest, InvalidRequestError, RequestConfig, load_engine
from framework.backend import NEUTRAL_VALUES

USER = {"role": "user", "content": "Name a river."}


@pytest.mark.parametrize("system", [None, "", "Be brief."])
def test_a_chat_gets_the_templates_ids(engine, system):
    chat = [USER] if system is None else [{"role": "system", "content": system}, USER]
    expected = tiny.byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert one(engine, chat, max_tokens=1).prompt_token_ids == engine.tokenize(chat) == expected
    assert ("Be kind" in engine.detokenize(expected)) == (system is None)


def test_every_form_of_a_request_is_the_same(engine):
    forms = [USER["content"], [USER], {"messages": [USER]}, InferRequest([USER], id=7), ids(engine.tokenize([USER]))]
    config = RequestConfig(temperature=0, max_tokens=4, stop=["zz"])
    untouched = copy.deepcopy((forms, config))
    responses = engine.infer(forms, config)
    assert all(bits(response) == bits(responses[0]) for response in responses)
    assert responses[3].request_id == 7
    assert (forms, config) == untouched


def test_template_arguments_act_or_are_refused(engine):
    def ending(**fields):
        return engine.detokenize(engine.tokenize(InferRequest([USER], **fields)))

    assert ending(chat_template_kwargs={"shout": True}).endswith("assistant:!")
    assert ending(continue_final_message=True).endswith("Name a river.")
    for name in ("enable_thinking", "truncation"):
        with pytest.raises(InvalidRequestError, match=name):
            ending(chat_template_kwargs={name: True})


def test_bos_is_never_doubled(tmp_path, backend):
    tokenizer = tiny.byte_tokenizer(adds_bos=True, template="{{ bos_token }}{{ messages[0].content }}")
    with load_engine(tiny.save(tmp_path, tokenizer=tokenizer), backend) as engine:
        expected = [tiny.BOS, *engine.tokenize("Hello")]
        for request in ("Hello", InferRequest(prompt="Hello"), InferRequest(prompt="<s>Hello")):
            assert one(engine, request, max_tokens=1).prompt_token_ids == expected
            assert asyncio.run(engine.infer_async(request, {"max_tokens": 1})).prompt_token_ids == expected


def test_a_tokenizer_saved_with_truncation_does_not_truncate(tmp_path, backend):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(4)
    with load_engine(tiny.save(tmp_path, tokenizer=tokenizer), backend) as engine:
        assert len(engine.tokenize(InferRequest(prompt="x" * 50))) == 50


def test_without_a_template_a_string_is_raw_text(tmp_path, backend):
    folder = tiny.save(tmp_path / "model", tokenizer=tiny.byte_tokenizer(template=None))
    with load_engine(folder, backend) as engine:
        assert one(engine, "good", max_tokens=1).prompt_token_ids == engine.tokenize("good")
        with pytest.raises(InvalidRequestError, match="no chat template"):
            one(engine, [USER])
    (template := tmp_path / "template.jinja").write_text("Q: {{ messages[0].content }}")
    with load_engine(folder, backend, chat_template=template) as engine:
        assert engine.detokenize(engine.tokenize([USER])) == "Q: Name a river."


def test_unset_fields_are_neutral_and_fill_the_context(engine):
    response = one(engine, ids([5] * (tiny.CONTEXT - 3)), ignore_eos=True)
    config, choice = response.config, response.choices[0]
    assert (config.temperature, config.top_k, config.top_p, config.repetition_penalty) == (1, 0, 1, 1)
    assert (config.max_tokens, choice.finish_reason, choice.stop_reason) == (3, "length", "max_model_len")
    assert None not in config.model_dump(include={*NEUTRAL_VALUES, "max_tokens"}).values()


def test_there_is_no_hidden_top_k(engine):
    assert len({tuple(each) for each in token_ids(one(engine, "The", temperature=5, n=200, max_tokens=1, seed=0))}) > 50


@pytest.mark.parametrize("written", [{"top_k": 1}, {"do_sample": False, "temperature": 0.7}])
def test_the_checkpoints_defaults_apply_and_are_shown(tmp_path, backend, caplog, written):
    def distinct(engine, **config):
        response = one(engine, "Hi", n=8, max_tokens=3, seed=0, **config)
        return len(set(map(tuple, token_ids(response)))), response.config

    folder = tiny.save(tmp_path, generation=written)
    with load_engine(folder, backend) as engine:
        count, config = distinct(engine)
        assert count == 1
        assert (config.top_k, config.temperature) == ((1, 1) if "top_k" in written else (0, 0))
        assert distinct(engine, top_k=-1, temperature=2)[0] == 8
    with load_engine(folder, backend, generation_config="neutral") as engine:
        assert distinct(engine)[0] > 1
    assert caplog.text.count("unset fields take") == 1
