import asyncio
import json
import re
import threading
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny
import torch
import transformers
from checks import bits, is_idle, one, token_ids
from schemas import DIGIT, RECURSIVE, SCHEMAS, record

from framework import EngineError, InferRequest, InvalidRequestError, decoding, load_engine
from framework.pipeline.constraints import compiler
from framework.pipeline.constraints.guide import Guide

FORM = record(
    **{"the good night river": DIGIT, "on Thursday": {"type": "boolean"}, "and the colour": {"const": "blue"}}
)


def test_samples_fit_their_schemas(engine):
    configs = [{"json_schema": schema, "seed": 1, "n": 3, "max_tokens": 300} for schema in [*SCHEMAS, RECURSIVE]]
    for response in engine.infer(["Hi"] * len(configs), configs):
        for choice in response.choices:
            assert choice.finish_reason == "stop" and choice.message.parsed == json.loads(choice.message.content)
            jsonschema.validate(choice.message.parsed, response.config.json_schema)
    assert is_idle(engine)


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=1, le=20)


class Picky(Pet):
    @pydantic.field_validator("age")
    @classmethod
    def _never(cls, age):
        raise ValueError("too old")


def test_a_pydantic_class_comes_back_as_an_object(engine):
    response = one(engine, "Hi", json_schema=Pet, seed=1)
    assert isinstance(response.parsed, Pet) and response.parsed.model_dump() == json.loads(response.text)
    assert json.loads(response.model_dump_json())["config"]["json_schema"] == Pet.model_json_schema()
    assert engine.infer(["Hi"], response.config)[0].text == response.text
    assert one(engine, "Hi", json_schema=Pet, max_tokens=3).parsed is None
    assert one(engine, "Hi", json_schema={"const": 100}, stop="0").parsed is None
    (choice,) = one(engine, "Hi", json_schema=Picky).choices
    assert (choice.finish_reason, choice.message.parsed) == ("content_filter", None)
    assert "too old" in choice.message.parse_error


@pytest.mark.parametrize(
    ("config", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c/]{2}"}, r"[0-9]{3}-[a-c/]{2}"),
        ({"regex": "^(up|down)$"}, "up|down"),
        ({"structured_outputs_regex": "a+b"}, "a+b"),
        ({"choices": ["yes", "yes, sir", "🌧️\n", 'a"\\|.', "</s>"]}, r'yes|yes, sir|🌧️\n|a"\\\|\.|</s>'),
        ({"grammar": 'start: "(" start? ")"'}, r"\(+\)+"),
        ({"grammar": '?start: "a"+ "b"'}, "a+b"),
        ({"json_schema": {"name": "x", "schema": {"type": "boolean"}, "strict": True}}, "true|false"),
        ({"json_schema": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, r"-?\d{1,16}"),
        ({"json_schema": record(a=DIGIT) | {"x-guidance": {"coerce_one_of": True}}}, r'\{"a": \d\}'),
        ({"grammar": 'root ::= "x" [0-9] | "y"'}, "x[0-9]|y"),
    ],
)
def test_the_other_kinds(engine, config, pattern):
    choices = one(engine, "Hi", seed=0, n=24, temperature=3, **config).choices
    assert all(each.finish_reason == "stop" and re.fullmatch(pattern, each.message.content) for each in choices)
    assert len({each.message.content for each in choices}) > 1


@pytest.mark.parametrize("more", [{}, {"top_logprobs": 2}, {"logprobs": True, "logprobs_mode": "processed"}])
def test_jumping_changes_no_token(folder, backend, more):
    configs = [{"json_schema": FORM, "seed": 3, "n": 2, "max_tokens": length, **more} for length in (1, 2, 9, 200)]
    configs += [{"regex": "red, green, blue", "stop": "een, b", **more}, {"seed": 1, "max_tokens": 9, **more}]
    steps, answers = [], []
    for jumps in (True, False):
        with load_engine(folder, backend, enable_jump_forward=jumps) as engine:
            answers.append(engine.infer(["Hi"] * len(configs), configs))
            before = engine.stats().steps
            one(engine, "Hi", **configs[3])
            steps.append(engine.stats().steps - before)
    same = bits if backend == "native" else token_ids
    assert list(map(same, answers[0])) == list(map(same, answers[1]))
    assert answers[0][4].text == "red, gr"
    assert "logprobs_mode" in more or steps[0] * 3 < steps[1]


def test_both_backends_draw_the_same_tokens(folder):
    with load_engine(folder, "native") as native, load_engine(folder, "transformers") as other:
        config = {"json_schema": SCHEMAS[13], "seed": 5, "n": 4}
        assert token_ids(one(native, "Hi", **config)) == token_ids(one(other, "Hi", **config))


def test_processed_logprobs_show_the_mask(engine):
    response = one(engine, "Hi", regex="[01]", logprobs_mode="processed", top_logprobs=5, temperature=1)
    top = response.choices[0].logprobs.content[0].top_logprobs
    assert {each.token for each in top} == {"0", "1"}
    assert sum(torch.tensor(each.logprob).exp() for each in top) == pytest.approx(1)


def test_any_eos_ends_it_and_a_padded_row_is_never_drawn(tmp_path, backend):
    folder = tiny.save(tmp_path, tiny.random_model(vocab_size=320), generation={"eos_token_id": [1, 0]})
    with load_engine(folder, backend) as engine:
        (choice,) = one(engine, "Hi", regex="[0-9]{3,6}", logit_bias={0: 100}).choices
        assert re.fullmatch("[0-9]{3}", choice.message.content) and choice.token_ids[3:] == [0]
        wild = one(engine, "Hi", regex="(?s:.*)", temperature=50, max_tokens=100, n=4, seed=0)
        assert max(token for choice in token_ids(wild) for token in choice) < tiny.VOCAB


@pytest.mark.parametrize("text", [" good night", "good night", "s ☂"])
def test_a_tokenizer_that_adds_spaces(tmp_path, backend, text):
    with load_engine(
        tiny.save(tmp_path, tokenizer=tiny.metaspace_tokenizer()), backend, chat_template=tiny.TEMPLATE
    ) as engine:
        assert [one(engine, request, choices=[text]).text for request in ("Hi", InferRequest(prompt="s"))] == [text] * 2


def test_a_reply_may_start_with_the_space_that_its_tokenizer_hides(tmp_path):
    tokenizer = tiny.metaspace_tokenizer()
    with load_engine(tiny.save(tmp_path, tokenizer=tokenizer), chat_template=tiny.TEMPLATE) as engine:
        for token in tokenizer.convert_tokens_to_ids(["▁night", "<0x20>"]):
            (choice,) = one(engine, "Hi", choices=["good", "night"], logit_bias={token: 100}).choices
            assert choice.token_ids[0] == token and choice.message.content in ("good", "night")


def test_long_chains_of_references_and_rules_do_not_end_the_process(folder):
    links = range(5000)
    schema = {
        "$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in links} | {"d5000": {"const": 1}},
        "$ref": "#/$defs/d0",
    }
    grammar = "start: T0\n" + "".join(f"T{n}: T{n + 1}\n" for n in links) + 'T5000: "1"'
    with load_engine(folder) as engine:
        assert [one(engine, "Hi", **each).text for each in ({"json_schema": schema}, {"grammar": grammar})] == [
            "1",
            "1",
        ]


def test_grammars_that_take_too_long_do_not_pile_up(folder, monkeypatch):
    release, compile_here = threading.Event(), compiler._compile_here
    first, second, third = ({"choices": [letter * 5000], "max_tokens": 1} for letter in "abc")
    with load_engine(folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "_MOST_SECONDS", 0)
            patch.setattr(compiler, "_compile_here", lambda *given: release.wait(30) and compile_here(*given))
            for config in (first, first, second, second):
                with pytest.raises(InvalidRequestError, match="took over 0 s"):
                    engine.submit("Hi", config)
        with pytest.raises(EngineError, match="still compiling"):
            engine.submit("Hi", third)
        assert one(engine, "Hi", choices=["short"]).text == "short"
        overdue = [thread for thread in threading.enumerate() if thread.name == "framework-deep"]
        release.set()
        for thread in overdue:
            thread.join()
        assert len(overdue) == 2 and one(engine, "Hi", **third).text == "c"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"json_schema": {"unevaluatedItems": False}}, "json_schema cannot be enforced: .*unevaluatedItems"),
        ({"json_schema": {"pattern": "(?=(a{999}){999})"}}, "repeats over"),
        ({"json_schema": {"type": "string", "format": "postcode"}}, "postcode"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"json_schema": {"enum": [{1, 2}]}}, "not JSON"),
        ({"json_schema": nested(150)}, "nest at most"),
        ({"json_schema": record(a={"enum": [[2**53 + 1]]})}, "enum cannot be enforced with a number beyond"),
        ({"json_schema": {"type": "integer", "minimum": 10**30}}, "minimum cannot be enforced"),
        ({"json_schema": record(maxlength={"maxlength": 3})}, "did you mean 'maxLength'"),
        ({"regex": "[a&&b]"}, "no token of this model can come next"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(["}, "regex cannot be enforced"),
        ({"regex": "(?=a)b"}, "look-"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "nested"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar cannot"),
        ({"regex": "a", "choices": ["a"]}, "at most one of regex and choices"),
        ({"regex": "up|down", "min_tokens": 20}, "cannot go with min_tokens"),
        ({"regex": "up|down", "ignore_eos": True}, "cannot go with ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, config, cause):
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        engine.submit("Hi", config)
    assert "\n" not in str(raised.value) and len(str(raised.value)) < 400


def test_a_grammar_that_gives_up_fails_alone(engine):
    plain = {"seed": 1, "max_tokens": 9}
    # After a few tokens it branches in more ways than the parser follows.
    wide = f'start: /[0-9]{{4}}/ "-" ({" | ".join(f"r{n}" for n in range(2100))})\n'
    configs = [{"grammar": wide + "\n".join(f'r{n}: "x" "{n}" r{n}?' for n in range(2100))}, plain]
    failed, good = engine.infer(["Hi"] * 2, configs, return_exceptions=True)
    assert isinstance(failed, InvalidRequestError) and "the constraint cannot go on" in str(failed)
    assert token_ids(good) == token_ids(one(engine, "Hi", **plain)) and is_idle(engine)


def test_a_slow_grammar_holds_up_no_one(engine, monkeypatch):
    config, plain = {"regex": "[ab]*a[ab]{24}", "seed": 1, "max_tokens": 30}, {"seed": 1, "max_tokens": 20}
    expected, advance, may_go_on = one(engine, "Hi", **config), Guide.advance, threading.Event()

    def stalled(guide, *arguments):
        assert "grammar" not in threading.current_thread().name or may_go_on.wait(30)
        return advance(guide, *arguments)

    monkeypatch.setattr(decoding, "_QUICK_SECONDS", -1)
    monkeypatch.setattr(Guide, "advance", stalled)
    slow, dropped, other = (engine.submit("Hi", each) for each in (config, config, plain))
    assert token_ids(other.result(30)) == token_ids(one(engine, "Hi", **plain)) and not slow.finished
    dropped.cancel()
    may_go_on.set()
    assert token_ids(slow.result(30)) == token_ids(expected)


def test_processors_see_every_position_and_come_before_the_constraint(engine):
    seen = []

    def counting(prompt, output, logits):
        seen.append((prompt, output))
        logits[20 + len(output)] = 1e4
        return logits

    response = one(engine, "Hi", logits_processors=[counting], max_tokens=3, temperature=0, logprobs=True)
    assert token_ids(response) == [[20, 21, 22]]
    assert seen == [(response.prompt_token_ids, [20, 21, 22][:length]) for length in range(3)]
    raw = engine.score([(response.prompt_token_ids, [20, 21, 22])])[0].logprob
    assert sum(each.logprob for each in response.choices[0].logprobs.content) == pytest.approx(raw, abs=1e-4)
    assert one(engine, "Hi", logits_processors=[counting], regex="xyz").text == "xyz"


def test_vllms_and_transformers_processors_work(engine):
    greedy = {"temperature": 0, "max_tokens": 12}
    first = token_ids(one(engine, "Hi", **greedy))[0][0]
    ban = lambda output, logits: logits.index_fill(0, torch.tensor(first), -torch.inf)  # noqa: E731
    assert first not in token_ids(one(engine, "Hi", logits_processors=[ban], **greedy))[0]
    theirs = one(engine, "Hi", logits_processors=[transformers.RepetitionPenaltyLogitsProcessor(3.0)], **greedy)
    assert token_ids(theirs) == token_ids(one(engine, "Hi", repetition_penalty=3, **greedy))


def cancelled(output, logits):
    raise asyncio.CancelledError  # which is no Exception


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda _, logits: 1 / 0, "ZeroDivision"),
        (cancelled, "processor failed: CancelledError"),
        (lambda _, logits: logits[:5], "shape"),
        (lambda _, logits: logits * torch.nan, "NaN"),
    ],
)
def test_a_bad_processor_fails_its_request_alone(engine, processor, cause):
    configs = [{"logits_processors": [processor]}, {"max_tokens": 4, "ignore_eos": True}]
    bad, good = engine.infer(["Hi"] * 2, configs, return_exceptions=True)
    assert isinstance(bad, EngineError) and cause in str(bad)
    assert good.usage.completion_tokens == 4 and is_idle(engine)
