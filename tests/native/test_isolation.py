"""What one request may do to another through the caches, and what a request that generates nothing computes."""

import contextlib
import copy

import pytest
import tiny
import torch
from ahead import running_ahead
from checks import bits, ids, is_idle, logprobs_of, one, token_ids

from framework import BatchError, EngineError, InferRequest, load_engine
from framework_native.kernels.inline import InlineRunner

POISON = 7
PREFIX = [token for token in tiny.random_ids(60) if token != POISON][:40]
CONFIG = {"temperature": 0, "max_tokens": 4, "logprobs": True, "ignore_eos": True, "logit_bias": {POISON: -100}}


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory, model):
    model = copy.deepcopy(model)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    with torch.no_grad():
        model.get_input_embeddings().weight[POISON] = torch.inf
    return tiny.save(tmp_path_factory.mktemp("overflowing"), model)


@pytest.mark.parametrize("pace", [contextlib.nullcontext, running_ahead])
def test_nan_fails_one_request_and_leaves_nothing_cached(overflowing, pace):
    """torch's attention multiplies masked values by zero, so there a NaN also spoils the tokens before it."""
    poisoned = ids([*PREFIX, POISON, 5])
    others = [ids([*PREFIX, 9])] * 4
    scoring = {"prompt_logprobs": 0, "prompt_logprobs_start": 35}
    configs = [
        CONFIG | more for more in ({}, {"n": 2, "max_tokens": 1}, {"n": 2} | scoring, {"max_tokens": 0} | scoring)
    ]
    with pace(), load_engine(overflowing, "native", kernels="reference") as engine:
        with pytest.raises(BatchError, match="NaN"):
            one(engine, poisoned, **CONFIG)
        assert is_idle(engine) and engine.stats().cached_blocks == 0
        expected = engine.infer(others, configs)
        engine.flush_cache()
        failure, *responses = engine.infer([poisoned, *others], [CONFIG, *configs], return_exceptions=True)
        assert isinstance(failure, EngineError) and is_idle(engine)
        engine.flush_cache()
        one(engine, poisoned, max_tokens=0)  # it reads no logits, so nobody sees the NaN
        responses.append(one(engine, others[0], **CONFIG))
    for response, alone in zip(responses, [*expected, expected[0]], strict=True):
        assert token_ids(response) == token_ids(alone) and cached(response) == 0
        torch.testing.assert_close(logprobs_of(response), logprobs_of(alone), atol=1e-4, rtol=0)
        scores = [[entry and entry.logprob for entry in each.prompt_logprobs or ()] for each in (response, alone)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_only_requests_with_one_salt_share_a_prefix_in_the_model_and_in_its_draft(folder, monkeypatch):
    starts, start = [], InlineRunner.start
    monkeypatch.setattr(
        InlineRunner, "start", lambda runner, plan, draws: starts.extend(plan.chunks) or start(runner, plan, draws)
    )
    requests = [InferRequest(prompt_token_ids=PREFIX, cache_salt=salt) for salt in ("a", "b", None, "a", None)]
    with load_engine(folder, "native", speculative=folder) as engine:
        object.__setattr__(engine._stepper.speculator.proposer, "relative_cost", 0)
        responses = [one(engine, request, **CONFIG | {"max_tokens": 20}) for request in requests]
    assert [*map(cached, responses)] == [0, 0, 0, 32, 32]
    assert sum(chunk.first_position == 0 for chunk in starts) == 2 * 3
    assert all(bits(response) == bits(responses[0]) for response in responses)


@pytest.mark.parametrize("pace", [contextlib.nullcontext, running_ahead])
def test_max_tokens_0_computes_only_the_logits_that_it_reports(folder, monkeypatch, pace):
    drawn, rows, start = [], [], InlineRunner.start

    def watched(runner, plan, draws):
        drawn.extend(draws)
        rows.extend(plan.logit_rows)
        return start(runner, plan, draws)

    monkeypatch.setattr(InlineRunner, "start", watched)
    with pace(), load_engine(folder, "native", max_num_batched_tokens=16) as engine:
        response = one(engine, ids(PREFIX), max_tokens=0, n=2, logits_processors=[lambda output, logits: 1 / 0])
        assert [(choice.token_ids, choice.finish_reason) for choice in response.choices] == [([], "length")] * 2
        assert drawn == rows == []
        scored = one(engine, ids(PREFIX), max_tokens=0, prompt_logprobs=0, prompt_logprobs_start=36)
        assert (
            [draw.given for draw in drawn] == [entry.token_id for entry in scored.prompt_logprobs[36:]] == PREFIX[36:]
        )
        assert (len(rows), cached(scored)) == (4, 32) and is_idle(engine)
