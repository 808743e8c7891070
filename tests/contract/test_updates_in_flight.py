"""Pauses, updates under running requests, and the deeper sleep."""

import copy
import itertools

import pytest
import tiny
import torch
from checks import between_steps, bits, ids, is_idle, logprobs_of, one, wait_until
from seeing import asking, drawn, save_seeing_model

from framework import EngineError, InferRequest, InvalidRequestError, RequestCancelledError, load_engine

PROMPT = ids(tiny.random_ids(8) * 5)
CONFIG = {"seed": 1, "max_tokens": 30, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def shared(folder, backend):
    with load_engine(folder, backend) as engine:
        yield engine


@pytest.fixture
def own(shared, model):
    yield shared
    shared.pause("abort")
    shared.update_weights(model)
    shared.resume()


def under_way(engine, requests, steps=4):
    """Their handles, with the engine paused in the middle of them."""
    engine.pause()
    handles = [engine.submit(*each) for each in requests]
    between_steps(engine, steps, engine.pause)
    return handles


def assert_stretches_score_alike(response, request, fresh, exact):
    """`fresh` has an engine for each version, which never had other weights."""
    for choice in response.choices:
        found = torch.tensor([each.logprob for each in choice.logprobs.content])
        versions = torch.tensor(choice.weight_versions or [response.weight_version] * len(found))
        assert versions.tolist() == sorted(versions.tolist()) and set(versions.tolist()) <= set(fresh)
        for version, engine in fresh.items():
            scored = torch.tensor([each.logprob for each in engine.score([(request, choice.token_ids)])[0].tokens])
            own = versions == version
            torch.testing.assert_close(found[own], scored[own], atol=0 if exact else 1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "backend", "options"),
    [
        ("llama", "native", {"speculative": "draft"}),
        ("gemma2", "native", {"block_size": 4, "max_num_batched_tokens": 48}),
        ("lfm2", "native", {"block_size": 4}),
        ("llama", "transformers", {}),
        ("lfm2", "transformers", {}),
    ],
    ids=str,
)
def test_each_stretch_of_tokens_has_the_logprobs_of_a_fresh_engine_of_its_version(family, backend, options, tmp_path):
    first = tiny.random_model() if family == "llama" else tiny.distinctive_model(family)
    models, tokenizer = [first, tiny.nudged(first, 1), tiny.nudged(first, 2)], tiny.byte_tokenizer()
    if "speculative" in options:
        small = tiny.random_model(num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2)
        options = options | {"speculative": str(tiny.save(tmp_path, small))}
    fresh = {number: load_engine(each, backend, tokenizer=tokenizer) for number, each in enumerate(models)}
    guided = {"seed": 2, "logprobs": True, "regex": "[a-z]{3} good night [0-9]{20}"}
    requests = [(PROMPT, CONFIG | {"n": 2, "max_tokens": 60}), (ids(tiny.random_ids(9, 1)), guided), (PROMPT, CONFIG)]
    with load_engine(copy.deepcopy(first), backend, tokenizer=tokenizer, **options) as engine:
        handles = under_way(engine, requests, steps=5)
        engine.update_weights(models[1], running="recompute")
        assert between_steps(engine, 9, lambda: engine.update_weights(models[2], running="recompute")) == 2
        streamed = [each.choices[0] for each in handles[0] if each.choices[0].index == 0]
        responses = [each.result(30) for each in handles]
        wait_until(lambda: is_idle(engine))
        assert "speculative" not in options or engine.stats().guessed_tokens

    versions = responses[0].choices[0].weight_versions
    assert [version for version, _ in itertools.groupby(versions)] == [0, 1, 2]
    assert [version for each in streamed for version in each.weight_versions or [0]] == versions
    for response, (request, _) in zip(responses, requests, strict=True):
        assert_stretches_score_alike(response, request, fresh, exact=backend == "native")
    for each in fresh.values():
        each.close()


def test_images_are_encoded_again_by_the_new_tower(tmp_path, backend):
    model, processor = save_seeing_model(tmp_path, "llava")
    trained, (messages, images) = tiny.nudged(model, 5), asking(drawn("red"), "What?")
    request = InferRequest(messages, images=images)
    with (
        load_engine(tmp_path, backend) as engine,
        load_engine(trained, backend, tokenizer=processor) as fresh,
    ):
        one(engine, request, max_tokens=1)  # so that the image is cached, and few steps wait for it
        (handle,) = under_way(engine, [(request, CONFIG | {"max_tokens": 40})])
        while not handle._generation.has_tokens:
            between_steps(engine, 2, engine.pause)
        engine.update_weights(trained, running="recompute")
        engine.resume()
        (choice,) = (response := handle.result(30)).choices
        scored = torch.tensor([each.logprob for each in fresh.score([(request, choice.token_ids)])[0].tokens])
    first = choice.weight_versions.index(1)
    torch.testing.assert_close(logprobs_of(response)[first:], scored[first:], atol=1e-3 * (backend != "native"), rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_a_kept_cache_serves_its_own_request_and_no_other(family, backend):
    model, tokenizer = tiny.distinctive_model(family), tiny.byte_tokenizer()
    trained, options = tiny.nudged(model), {"block_size": 4} if backend == "native" else {}
    with (
        load_engine(model, backend, tokenizer=tokenizer, **options) as engine,
        load_engine(trained, backend, tokenizer=tokenizer, **options) as fresh,
    ):
        (handle,) = under_way(engine, [(PROMPT, CONFIG | {"max_tokens": 50})])
        engine.update_weights(trained, running="keep")
        engine.resume()
        (choice,) = (response := handle.result(30)).choices
        scored = torch.tensor([each.logprob for each in fresh.score([(PROMPT, choice.token_ids)])[0].tokens])
        first = choice.weight_versions.index(1)
        assert first > 0 and (logprobs_of(response) - scored)[first:].abs().max() > 1e-2
        longer = ids(PROMPT.prompt_token_ids + choice.token_ids)
        later = one(engine, longer, **CONFIG)
        assert (bits(later), later.usage.prompt_tokens_details.cached_tokens) == (bits(one(fresh, longer, **CONFIG)), 0)


def test_a_pause_holds_requests_where_they_are_and_changes_no_answer(own, model):
    expected = [each.choices[0].token_ids for each in own.infer([PROMPT, "Hi"], CONFIG)]
    (running,) = under_way(own, [(PROMPT, CONFIG)])
    late, search, steps = own.submit("Hi", CONFIG), own.submit("Hi", {"num_beams": 2, "max_tokens": 2}), own._loop.steps
    for change in (own.sleep, lambda: own.update_weights(model)):
        with pytest.raises(InvalidRequestError, match="paused with requests unfinished"):
            change()
    assert own.is_paused and own._loop.steps == steps and own.stats().waiting >= 1 and not running.finished
    own.resume()
    assert [each.result(30).choices[0].token_ids for each in (running, late)] == expected
    assert search.result(30).choices and running.result().choices[0].weight_versions is None and not own.is_paused


def test_a_pause_can_wait_or_abort(own, model):
    running = own.submit(PROMPT, CONFIG)
    own.pause("wait")
    late = own.submit(PROMPT, CONFIG)
    version = own.update_weights(tiny.nudged(model))
    own.resume()
    assert (running.result(0).weight_version, late.result(30).weight_version) == (version - 1, version)

    handles = [*under_way(own, [(PROMPT, CONFIG)]), own.submit("Hi")]
    own.pause("abort")
    for handle in handles:
        with pytest.raises(RequestCancelledError):
            handle.result(30)
    for call in (lambda: own.pause("later"), lambda: own.sleep(3), lambda: own.update_weights(model, running=True)):
        with pytest.raises(InvalidRequestError, match="must be"):
            call()


def test_scores_never_mix_versions(model, folder):
    with load_engine(folder, "native", max_num_batched_tokens=4, max_num_seqs=1) as engine:
        expected = one(engine, PROMPT, prompt_logprobs=0, max_tokens=1).prompt_logprobs
        engine.pause()
        handle, queued = (engine.submit(PROMPT, CONFIG | {"prompt_logprobs": 0}) for _ in range(2))
        between_steps(engine, 2, lambda: engine.update_weights(tiny.nudged(model), running="recompute"))
        response = handle.result(30)
        assert queued.result(30).weight_version == 1  # it had not begun, so it held nothing up
    assert (response.prompt_logprobs, response.weight_version) == (expected, 0)
    assert response.choices[0].weight_versions[-1] == 1


@pytest.mark.parametrize(
    "options",
    [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"kernels": "reference"}],
    ids=str,
)
def test_the_deeper_sleep_needs_a_whole_update(options, tmp_path):
    model, tokenizer = tiny.distinctive_model("mixtral").bfloat16(), tiny.byte_tokenizer()
    trained, request = tiny.nudged(model), InferRequest(prompt="Hi", adapter="a")
    tiny.random_adapter(tmp_path, model, target_modules=["q_proj"])
    with (
        load_engine(model, "native", tokenizer=tokenizer, **options) as engine,
        load_engine(trained, "native", tokenizer=tokenizer, **options) as fresh,
    ):
        for each in (engine, fresh):
            each.load_adapter("a", tmp_path)
        engine.sleep(2)
        assert engine.is_sleeping and engine.stats().weight_bytes == 0
        with pytest.raises(InvalidRequestError, match="needs the whole model"):
            engine.update_weights({"lm_head.weight": trained.lm_head.weight})
        with pytest.raises(InvalidRequestError, match="call update_weights before wake"):
            engine.wake()
        with pytest.raises(EngineError, match="asleep"):
            engine.submit(request).result(30)
        engine.update_weights(trained)
        engine.wake()
        assert bits(one(engine, request, **CONFIG)) == bits(one(fresh, request, **CONFIG))
