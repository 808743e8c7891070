import copy
import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from checks import bits, ids, is_idle, one, token_ids, wait_until

from framework import EngineError, InvalidRequestError, load_engine

PROMPT = ids(tiny.random_ids(48))
CONFIG = {"seed": 1, "max_tokens": 8, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def trained(model):
    return tiny.nudged(model)


@pytest.fixture(scope="module")
def answers(engine, trained, backend):
    """Before and after the update, each from an engine that never had other weights."""
    with load_engine(trained, backend, tokenizer=tiny.byte_tokenizer()) as fresh:
        return bits(one(engine, PROMPT, **CONFIG)), bits(one(fresh, PROMPT, **CONFIG))


@pytest.fixture
def own(folder, backend):
    with load_engine(folder, backend) as engine:
        yield engine


def gate():
    """A config whose request stops the engine's thread at its third token, until it is let through."""
    arrived, may_pass = threading.Event(), threading.Event()

    def wait(output, logits):
        if len(output) == 2:
            arrived.set()
            assert may_pass.wait(30)

    return CONFIG | {"logits_processors": [wait]}, arrived, may_pass


@pytest.mark.parametrize("form", ["state dict", "named tensors", "model", "folder"])
def test_after_an_update_a_warm_engine_equals_a_fresh_one(own, trained, answers, form, tmp_path):
    forms = {"state dict": trained.state_dict(), "named tensors": trained.named_parameters(), "model": trained}
    before = one(own, PROMPT, **CONFIG)
    assert own.update_weights(forms.get(form) or tiny.save(tmp_path, trained)) == 1 == own.weight_version
    after = one(own, PROMPT, **CONFIG)
    assert (bits(before), bits(after)) == answers and answers[0] != answers[1]
    assert (before.weight_version, after.weight_version, after.usage.prompt_tokens_details.cached_tokens) == (0, 1, 0)
    assert own.score([([5], [6])])[0].weight_version == 1


@pytest.mark.parametrize("bad", [{"model.norm.weight": torch.ones(3)}, {"model.nrom.weight": torch.ones(48)}, {"x": 1}])
def test_an_update_is_all_or_nothing(own, trained, answers, bad):
    with pytest.raises(InvalidRequestError):
        own.update_weights(trained.state_dict() | bad)
    response = one(own, PROMPT, **CONFIG)
    assert (bits(response), response.weight_version) == (answers[0], 0)


def test_an_update_waits_for_earlier_requests_and_holds_later_ones(own, trained, answers):
    gated, arrived, may_pass = gate()
    early = [own.submit(PROMPT, gated), own.submit(PROMPT, CONFIG)]
    assert arrived.wait(30)
    with ThreadPoolExecutor() as threads:
        update = threads.submit(own.update_weights, trained)
        wait_until(lambda: own._loop._held)
        late, dropped = own.submit(PROMPT, CONFIG), own.submit(PROMPT, CONFIG)
        dropped.cancel()
        assert not update.done() and own.stats().waiting >= 1
        may_pass.set()
    results = [handle.result(30) for handle in (*early, late)]
    assert [each.weight_version for each in results] == [0, 0, 1]
    assert [each.choices[0].token_ids for each in results] == [
        answers[version][0]["token_ids"] for version in (0, 0, 1)
    ]
    assert is_idle(own)


def test_closing_fails_a_waiting_update_and_those_behind_it(own, trained):
    gated, arrived, may_pass = gate()
    _running = own.submit(PROMPT, gated)
    assert arrived.wait(30)
    with ThreadPoolExecutor() as threads:
        update = threads.submit(own.update_weights, trained)
        wait_until(lambda: own._loop._held)
        late = own.submit(PROMPT, CONFIG)
        threads.submit(own.close)
        for waiting in (update, late):
            with pytest.raises(EngineError, match="closed"):
                waiting.result(30)
        may_pass.set()


def test_a_call_from_inside_a_step_is_refused(own, trained):
    for call in (lambda *_: own.update_weights(trained), lambda *_: own.score([("a", "b")])):
        with pytest.raises(EngineError, match="inside one of its own steps"):
            own.submit(PROMPT, {"logits_processors": [call]}).result(30)


def test_a_generator_may_reuse_its_buffers(own, trained, answers):
    buffers = {}
    own.update_weights(
        (name, buffers.setdefault(each.shape, each.clone()).copy_(each)) for name, each in trained.state_dict().items()
    )
    assert bits(one(own, PROMPT, **CONFIG)) == answers[1]


def test_a_search_ends_before_a_change(own, trained):
    config = {"num_beams": 2, "max_tokens": 20, "min_tokens": 20}
    expected = token_ids(one(own, PROMPT, **config))
    for change in (own.sleep, lambda: own.update_weights(trained)):
        search = own.submit(PROMPT, config)
        change()
        assert (token_ids(search.result(0)), search.result().weight_version) == (expected, 0)
        own.wake()


def test_sleep_and_wake(own, trained, answers):
    running = own.submit(PROMPT, CONFIG)
    own.sleep()
    own.sleep()
    assert bits(running.result(0)) == answers[0] and not own.stats().kv_bytes
    with pytest.raises(EngineError, match="asleep"):
        own.submit(PROMPT, CONFIG).result(30)
    own.wake()
    assert bits(one(own, PROMPT, **CONFIG)) == answers[0]
    own.sleep()
    own.update_weights(trained)
    own.wake()
    assert bits(one(own, PROMPT, **CONFIG)) == answers[1]


def test_only_a_named_native_backend_copies_a_model_in_memory(model, trained, answers):
    policy, tokenizer = copy.deepcopy(model), tiny.byte_tokenizer()
    with load_engine(policy, "native", tokenizer=tokenizer) as copied, load_engine(policy, tokenizer=tokenizer) as live:
        policy.load_state_dict(trained.state_dict())
        assert [token_ids(one(each, PROMPT, **CONFIG))[0] for each in (copied, live)] == [
            each[0]["token_ids"] for each in answers
        ]


def test_hidden_states_are_those_that_predicted_each_token(engine, model):
    config = CONFIG | {"return_hidden_states": True, "n": 2, "ignore_eos": False, "regex": "[a-z] good night [0-9]"}
    handle, plain = engine.submit(PROMPT, config), engine.submit("Hi", CONFIG)
    streamed = [state for chunk in handle if chunk.choices[0].index == 1 for state in chunk.choices[0].hidden_states]
    for choice in handle.result().choices:
        with torch.no_grad():
            states = model(
                torch.tensor([PROMPT.prompt_token_ids + choice.token_ids]), output_hidden_states=True
            ).hidden_states
        torch.testing.assert_close(torch.tensor(choice.hidden_states), states[-1][0, 47:-1], atol=1e-4, rtol=0)
    assert streamed == choice.hidden_states and plain.result().choices[0].hidden_states is None


def test_the_policy_gradient_example_raises_its_reward(folder):
    example = runpy.run_path(Path(__file__).parents[2] / "docs/examples/policy_gradient.py")
    rewards = example["train"](folder, steps=12, learning_rate=1e-2)
    assert min(rewards[-3:]) > 2 * rewards[0]
