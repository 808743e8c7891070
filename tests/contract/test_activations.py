import contextlib
import copy
import json

import numpy as np
import pytest
import tiny
import torch
from checks import one

from framework import Activations, InferRequest, InvalidRequestError, Steering, UnsupportedError, load_engine, run_batch

PROMPT, SHORT = tiny.random_ids(37), tiny.random_ids(9, seed=1)
VECTOR, DIRECTION = tiny.random_vectors(2)
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": True}
BOTH_LAYERS = {"activations": Activations(layers=[0, -1])}
STEERED = [
    Steering(vector=VECTOR, layers=0, positions=[3, -1, 39], scale=2),
    Steering(vector=DIRECTION, layers=[0, 1], mode="project_out"),
    Steering(vector=torch.tensor(VECTOR), layers=-1, positions="output"),
]


def ids(token_ids):
    return InferRequest(prompt_token_ids=token_ids)


def steer_by_hand(layer, stream):
    """STEERED, after PROMPT."""
    vector, unit = torch.tensor(VECTOR), torch.tensor(DIRECTION / np.linalg.norm(DIRECTION))
    if layer == 0:
        stream[[3, 36, 39]] += 2 * vector
    stream -= (stream @ unit)[:, None] * unit
    if layer == 1:
        stream[37:] += vector


@torch.no_grad()
def by_hooks(model, token_ids, change=lambda layer, stream: None):
    """Each layer's output, and the logprobs."""
    layers, seen = model.model.layers, []

    def hook(module, inputs, output):
        change(len(seen), output[0])
        seen.append(output[0].clone().numpy())

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook))
        return seen, model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def logprobs(choice):
    return [each.logprob for each in choice.logprobs.content]


def expect_as_hooks(model, prompt, choice, change=lambda layer, stream: None):
    seen, expected = by_hooks(model, prompt + choice.token_ids[:-1], change)
    assert choice.activation_positions == list(range(len(seen[0])))
    for layer, found in choice.activations.items():
        np.testing.assert_allclose(found, seen[layer], atol=1e-3)
    own = [float(expected[at, token]) for at, token in enumerate(choice.token_ids, len(prompt) - 1)]
    assert logprobs(choice) == pytest.approx(own, abs=1e-3)


def test_steered_and_plain_requests_share_a_batch_and_match_hooks(engine, model):
    sampled = GREEDY | BOTH_LAYERS | {"n": 2, "temperature": 1, "seed": 3}
    configs = [GREEDY | BOTH_LAYERS | {"steering": STEERED}, sampled, GREEDY, GREEDY | BOTH_LAYERS]
    steered, forked, plain, read = engine.infer([ids(PROMPT), ids(PROMPT[:30]), ids(PROMPT), ids(PROMPT)], configs)
    expect_as_hooks(model, PROMPT, steered.choices[0], steer_by_hand)
    expect_as_hooks(model, PROMPT, read.choices[0])
    for choice in forked.choices:
        expect_as_hooks(model, PROMPT[:30], choice)
    assert plain.activations is None and logprobs(plain.choices[0]) == pytest.approx(
        logprobs(read.choices[0]), abs=1e-4
    )
    assert logprobs(steered.choices[0]) != pytest.approx(logprobs(plain.choices[0]), abs=0.1)


@pytest.mark.parametrize(
    ("positions", "max_tokens", "expected"),
    [
        ("all", 0, range(9)),
        ("prompt", 3, range(9)),
        ("output", 3, [9, 10]),
        ("output", 0, []),
        ([-1, 0, 9], 2, [8, 0, 9]),
    ],
)
def test_positions(engine, model, positions, max_tokens, expected):
    wanted = {"layers": 1, "positions": positions}
    response = one(engine, ids(SHORT), **GREEDY | {"max_tokens": max_tokens, "activations": wanted})
    seen, _ = by_hooks(model, SHORT + response.choices[0].token_ids)
    assert response.choices[0].activation_positions == list(expected)
    np.testing.assert_allclose(response.activations[1], seen[1][list(expected)], atol=1e-3)
    assert json.loads(response.model_dump_json())["choices"][0]["activations"]["1"] == response.activations[1].tolist()


def test_tokens_that_a_grammar_forces_have_activations(engine, model):
    response = one(
        engine, ids(SHORT), **GREEDY | BOTH_LAYERS | {"max_tokens": 12, "ignore_eos": False, "regex": "[ab]xyzxyz"}
    )
    expect_as_hooks(model, SHORT, response.choices[0])


def test_prompt_embeds_stand_in_for_tokens(engine, model):
    embeds = [model.get_input_embeddings()(torch.tensor(each)) for each in (PROMPT, PROMPT[::-1])]
    requests = [*(InferRequest(prompt_embeds=each) for each in embeds), ids(PROMPT[:30])]
    responses = engine.infer(requests, GREEDY | BOTH_LAYERS | {"activations": {"layers": 0}})
    for response, prompt in zip(responses, (PROMPT, PROMPT[::-1], PROMPT[:30]), strict=True):
        expect_as_hooks(model, prompt, response.choices[0])
    again = one(engine, requests[1], **GREEDY)  # from the prefix cache, where there is one
    assert again.choices[0].token_ids == responses[1].choices[0].token_ids and again.prompt_token_ids is None


@pytest.mark.parametrize(
    ("request_", "config", "message"),
    [
        (None, {"activations": {"layers": 2}}, "no layer 2"),
        (None, {"activations": {"layers": []}}, "layers"),
        (None, {"activations": {"layers": 0, "positions": [-10]}}, "no position -10"),
        (None, {"activations": {"layers": 0, "positions": [10]}, "max_tokens": 2}, "no position 10"),
        (None, {"activations": {"layers": 0}, "stream": True}, "stream"),
        (None, {"activations": {"layers": 0}, "num_beams": 2}, "num_beams"),
        (None, {"steering": {"vector": [1, 2], "layers": 0}}, "hidden size is 48"),
        (None, {"steering": {"vector": [float("nan")] * 48, "layers": 0}}, "finite"),
        (None, {"steering": {"vector": [0] * 48, "layers": 0, "mode": "project_out"}}, "no direction"),
        ({"prompt_embeds": [[1, 2]]}, {}, "hidden size is 48"),
        ({"prompt_embeds": np.zeros((1, 2, 48))}, {}, "shape"),
        ({"prompt_embeds": np.zeros((2, 48))}, {"prompt_logprobs": 0}, "no tokens"),
        ({"prompt_embeds": np.zeros((2, 48))}, {"repetition_penalty": 2}, "set it to 1"),
    ],
)
def test_what_is_wrong_is_said(engine, request_, config, message):
    with pytest.raises((InvalidRequestError, UnsupportedError), match=message):
        engine.infer([request_ or ids(SHORT)], config)


def test_native_keeps_its_bits_through_chunks_preemption_speculation_and_the_cache(folder):
    repeating = SHORT * 4 + SHORT[:1]
    config = GREEDY | BOTH_LAYERS | {"max_tokens": 24, "steering": STEERED, "logit_bias": {SHORT[0]: 30}}
    tight = {"max_num_batched_tokens": 7, "block_size": 4, "num_blocks": 28}
    with load_engine(folder, "native", threads=1, speculative="off") as engine:
        alone = [one(engine, ids(prompt), **config) for prompt in (PROMPT, repeating)]
        plain = one(engine, ids(PROMPT), **GREEDY)
    with load_engine(folder, "native", threads=1, **tight) as engine:
        *together, beside = engine.infer([ids(PROMPT), ids(repeating)] * 2 + [ids(PROMPT)], [config] * 4 + [GREEDY])
        assert engine.stats().preemptions
    with load_engine(folder, "native", threads=1, speculative="ngram") as engine:
        together += engine.infer([ids(PROMPT), ids(repeating)], config)
        assert engine.stats().accepted_tokens
    assert logprobs(beside.choices[0]) == logprobs(plain.choices[0])
    for found, expected in zip(together, alone * 3, strict=True):
        assert logprobs(found.choices[0]) == logprobs(expected.choices[0])
        assert all(np.array_equal(found.activations[layer], expected.activations[layer]) for layer in (0, -1))


def test_the_prefix_cache_is_keyed_by_steering_from_where_it_acts(folder):
    def cached(engine, prompt=PROMPT, scale=1, positions="all", **config):
        steering = Steering(vector=VECTOR, layers=0, scale=scale, positions=positions)
        return one(
            engine, ids(prompt), max_tokens=0, steering=steering, **config
        ).usage.prompt_tokens_details.cached_tokens

    with load_engine(folder, "native", threads=1) as engine:
        one(engine, ids(PROMPT), max_tokens=0)
        assert [cached(engine), cached(engine), cached(engine, scale=2)] == [0, 32, 0]
        assert [cached(engine, positions=each) for each in ("output", [20], [20], [21])] == [32, 16, 32, 16]
        assert [cached(engine, activations={"layers": 0, "positions": each}) for each in (-1, 17, "all")] == [32, 16, 0]
        one(
            engine,
            ids(PROMPT[:20]),
            steering=Steering(vector=VECTOR, layers=0, positions="prompt", scale=3),
            max_tokens=1,
        )
        assert cached(engine, positions="prompt", scale=3) == 16


@pytest.mark.parametrize(("family", "kernels"), [("lfm2", "auto"), ("gemma2", "reference")])
def test_other_blocks_and_kernels(family, kernels):
    model = tiny.distinctive_model(family)
    model.set_attn_implementation("eager")  # the oldest transformers' sdpa leaves out Gemma 2's cap
    with load_engine(model, "native", tokenizer=tiny.byte_tokenizer(), threads=1, kernels=kernels) as engine:
        expect_as_hooks(model, PROMPT, one(engine, ids(PROMPT), **GREEDY | BOTH_LAYERS).choices[0])


def test_native_refuses_a_users_forward_hooks_but_not_those_of_transformers(model):
    model, tokenizer = copy.deepcopy(model), tiny.byte_tokenizer()
    model(torch.tensor([SHORT]), output_hidden_states=True)
    model.enable_input_require_grads()
    load_engine(model, "native", tokenizer=tokenizer, threads=1).close()
    model.model.layers[1].register_forward_hook(lambda *_: None)
    with pytest.raises(UnsupportedError, match=r"forward hook on model\.layers\.1"):
        load_engine(model, "native", tokenizer=tokenizer)


def test_layers_and_positions_may_be_numpy_or_torch_integers():
    found = Activations(layers=list(np.arange(2)), positions=[torch.tensor([0, 3]).argmax()])
    assert found == Activations(layers=[0, 1], positions=[1])


def test_a_job_writes_the_activations_that_it_was_asked_for(engine, tmp_path):
    config = {"max_tokens": 0, "activations": {"layers": [-1], "positions": [-1]}}
    run_batch(engine, [{"prompt_token_ids": SHORT}], output := tmp_path / "out.jsonl", config, use_tqdm=False)
    (choice,) = json.loads(output.read_text())["choices"]
    assert choice["activation_positions"] == [8]
    np.testing.assert_allclose(
        choice["activations"]["-1"], one(engine, ids(SHORT), **config).activations[-1], atol=1e-5
    )
