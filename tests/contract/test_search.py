"""num_beams, length_penalty and best_of."""

import threading

import pytest
import tiny
import torch
from checks import wait_until
from scripted import ScriptedEngine

from framework import (
    Capabilities,
    EngineError,
    InferRequest,
    InvalidRequestError,
    RequestCancelledError,
    UnsupportedError,
    load_engine,
)
from framework.backend import Token

SEARCHING = Capabilities(exact=Capabilities.everything().exact | {"num_beams", "best_of"})
COMMON_IDS = list(range(40, 70))  # as stop ids, they end beams at many lengths


def ask(engine, ids, **config):
    return engine.infer([InferRequest(prompt_token_ids=ids)], config)[0]


def transformers_beams(model, ids, stop_ids, **settings):
    with torch.inference_mode():
        rows = model.generate(torch.tensor([ids]), do_sample=False, eos_token_id=stop_ids, **settings)
    outputs = [row[len(ids) :].tolist() for row in rows]
    return [row[: next((at + 1 for at, each in enumerate(row) if each in stop_ids), None)] for row in outputs]


@pytest.fixture(scope="module")
def exact(folder, backend):
    with load_engine(folder, backend, dtype="float32") as engine:
        yield engine


@pytest.mark.parametrize(
    ("beams", "n", "length_penalty", "stop_ids", "min_tokens"),
    [
        (2, 1, 1, [], 0),
        (4, 4, 1, COMMON_IDS, 0),
        (3, 3, 0, COMMON_IDS, 0),
        (3, 3, 1.01, COMMON_IDS, 0),
        (3, 3, -1, COMMON_IDS, 3),
    ],
    ids=["plain", "all", "unnormalised", "longer", "short"],
)
def test_beams_are_those_of_transformers(exact, model, beams, n, length_penalty, stop_ids, min_tokens):
    shared = {"num_beams": beams, "length_penalty": length_penalty}
    lengths = set()
    for seed in range(2):
        ids = tiny.random_ids(9, seed)
        response = ask(exact, ids, n=n, max_tokens=10, min_tokens=min_tokens, stop_token_ids=stop_ids, **shared)
        expected = transformers_beams(
            model,
            ids,
            [tiny.EOS, *stop_ids],
            num_return_sequences=n,
            max_new_tokens=10,
            min_new_tokens=min_tokens,
            **shared,
        )
        assert [choice.token_ids for choice in response.choices] == expected
        lengths |= set(map(len, expected))
    assert len(lengths) > 1 or not stop_ids


def test_a_beam_has_the_logprobs_of_its_tokens_and_streams_as_it_returns(exact):
    ids, config = tiny.random_ids(9), {"num_beams": 3, "max_tokens": 6, "top_logprobs": 1, "prompt_logprobs": 0}
    response = ask(exact, ids, **config)
    (choice,) = response.choices
    (score,) = exact.score([(ids, choice.token_ids)])
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(
        [t.logprob for t in score.tokens], abs=1e-4
    )
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [1] * 6
    assert response.prompt_logprobs == ask(exact, ids, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    assert "".join(chunk.text for chunk in ask(exact, ids, **config, stream=True)) == response.text
    assert ask(exact, ids, **dict(response.config)).choices[0].token_ids == choice.token_ids


def test_a_stop_string_ends_a_beam_as_its_token_would(exact):
    ids = tiny.random_ids(9)
    written = ask(exact, ids, num_beams=3, max_tokens=8).choices[0].token_ids
    words = exact.detokenize(range(259, tiny.VOCAB))
    stop_id = next(each for each in written[1:] if (text := exact.detokenize([each])).isascii() and text not in words)
    config = {"num_beams": 3, "n": 3, "max_tokens": 8, "length_penalty": 0}
    by_text, by_id = (
        ask(exact, ids, stop=exact.detokenize([stop_id]), **config),
        ask(exact, ids, stop_token_ids=[stop_id], **config),
    )
    assert [choice.token_ids for choice in by_text.choices] == [choice.token_ids for choice in by_id.choices]
    assert by_text.choices[0].stop_reason == exact.detokenize([stop_id])


@pytest.mark.parametrize("length_penalty", [0, 1, 100])
def test_best_of_keeps_the_likeliest_of_the_choices_that_n_gives(exact, length_penalty):
    ids, config = tiny.random_ids(5), {"seed": 3, "max_tokens": 12, "stop_token_ids": COMMON_IDS}
    samples = ask(exact, ids, n=6, logprobs=True, **config).choices
    samples.sort(key=lambda c: -sum(t.logprob for t in c.logprobs.content) / len(c.token_ids) ** length_penalty)
    best = ask(exact, ids, n=2, best_of=6, length_penalty=length_penalty, **config).choices
    assert [(c.token_ids, c.message, c.finish_reason) for c in best] == [
        (c.token_ids, c.message, c.finish_reason) for c in samples[:2]
    ]
    assert [(choice.index, choice.logprobs) for choice in best] == [(0, None), (1, None)]


def test_on_native_a_search_has_the_same_bits_in_any_batch(folder):
    prompts = [InferRequest(prompt_token_ids=tiny.random_ids(length, length)) for length in (3, 17, 40)]
    configs = [{"num_beams": 4, "n": 2}, {"best_of": 3, "seed": 1}, {"temperature": 0}]
    configs = [config | {"max_tokens": 8, "logprobs": True} for config in configs]
    with load_engine(folder, "native") as engine:
        together = engine.infer(prompts, configs, use_tqdm=False)
        alone = [engine.infer([prompt], config)[0] for prompt, config in zip(prompts, configs, strict=True)]
    assert [each.choices for each in together] == [each.choices for each in alone]


@pytest.mark.parametrize(
    ("config", "error", "says"),
    [
        ({"num_beams": 2, "n": 3}, InvalidRequestError, "above num_beams"),
        ({"num_beams": 2, "best_of": 3}, InvalidRequestError, "at most one"),
        ({"num_beams": 2, "temperature": 0.7}, InvalidRequestError, "does not sample"),
        ({"num_beams": 2, "max_tokens": 0}, InvalidRequestError, "nothing to search"),
        ({"num_beams": 2, "repetition_penalty": 1.1}, UnsupportedError, "repetition_penalty; set it to 1.0"),
        ({"num_beams": 2, "logit_bias": {5: 1}}, UnsupportedError, "with logit_bias"),
        ({"num_beams": 2, "regex": "a+"}, UnsupportedError, "with regex"),
        ({"best_of": 2, "n": 3}, InvalidRequestError, "below n"),
        ({"best_of": 2, "temperature": 0}, InvalidRequestError, "all the same"),
        ({"best_of": 2, "logprobs_mode": "tempered"}, UnsupportedError, "raw logprobs"),
        ({"length_penalty": 2}, InvalidRequestError, "applies only with"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_makes_no_sense_is_refused_before_any_work(config, error, says):
    engine = ScriptedEngine(capabilities=SEARCHING)
    with pytest.raises(error, match=says):
        engine.submit("Hi", config)
    assert engine.generations == []


def second_round(engine):
    handle = engine.submit("Hi", {"num_beams": 2, "max_tokens": 2})
    wait_until(lambda: engine.generations)
    offer(engine.generations[0], 50, 51)
    wait_until(lambda: len(engine.generations) == 3)
    return handle


def offer(generation, first, second, weight_version=None):
    generation.weight_version = weight_version
    generation.emit(0, Token(first, -1.0, [(first, -1.0), (second, -2.0)]))


@pytest.mark.parametrize("ending", ["cancel", "failure"])
def test_a_search_that_ends_early_leaves_nothing_running(ending):
    engine = ScriptedEngine(capabilities=SEARCHING)
    handle = second_round(engine)
    if ending == "cancel":
        handle.cancel()
    else:
        engine.generations[2].fail(EngineError("out of memory"))
    with pytest.raises(RequestCancelledError if ending == "cancel" else EngineError):
        handle.result()
    wait_until(lambda: all(thread.name != "framework-search" for thread in threading.enumerate()))
    assert engine.stats().running == 0


def test_a_search_starts_again_when_the_weights_change():
    engine = ScriptedEngine(capabilities=SEARCHING)
    handle = second_round(engine)
    for number, first in enumerate([60, 60, 70, 80, 90], 1):
        wait_until(lambda number=number: len(engine.generations) > number)
        offer(engine.generations[number], first, first + 1, weight_version=1)
    assert (handle.result().choices[0].token_ids, handle.result().weight_version) == ([70, 80], 1)
