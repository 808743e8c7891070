"""Comparisons that several test files make."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from framework import InferRequest


def ids(token_ids):
    return InferRequest(prompt_token_ids=token_ids)


def one(engine, request, **config):
    return engine.infer([request], config)[0]


def bits(response):
    """Everything that must repeat exactly."""
    return [choice.model_dump() for choice in response.choices]


def token_ids(response):
    return [choice.token_ids for choice in response.choices]


def logprobs_of(response):
    return torch.tensor([entry.logprob for entry in response.choices[0].logprobs.content])


def oracle_logits(model, response):
    """Plain transformers' logits for each token of the response, given the tokens before it."""
    prompt, output = response.prompt_token_ids, response.choices[0].token_ids
    with torch.no_grad():
        return model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].float()


def oracle_logprobs(model, response):
    chosen = torch.tensor(response.choices[0].token_ids)
    return oracle_logits(model, response).log_softmax(-1).gather(1, chosen[:, None])[:, 0]


def assert_greedy_like(model, response):
    """Every token is transformers' greedy one, or within 1e-4 of it, and every logprob is within 1e-3."""
    logits, chosen = oracle_logits(model, response), torch.tensor(response.choices[0].token_ids)[:, None]
    assert (logits.max(-1).values - logits.gather(1, chosen)[:, 0]).max() <= 1e-4
    torch.testing.assert_close(logprobs_of(response), logits.log_softmax(-1).gather(1, chosen)[:, 0], atol=1e-3, rtol=0)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


def between_steps(engine, steps, change):
    """Resumes a paused engine, and makes a change after just so many steps. No request needs an option for that."""
    loop, last, stepper = engine._loop, engine._loop.steps + steps, engine._loop._stepper
    run, made = stepper.run, []
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as threads:

        def run_and_ask(plan):
            if loop.steps + 1 == last:
                made.append(threads.submit(change))
                wait_until(lambda: loop._held)
            return run(plan)

        patch.setattr(stepper, "run", run_and_ask)
        engine.resume()
        wait_until(lambda: made)
        return made[0].result(30)


def is_idle(engine):
    stats = engine.stats()
    return stats.running == stats.waiting == stats.used_blocks == 0
