"""What every backend that tells ids must share with a local one, on the same float32 model."""

import pytest
import torch
from checks import one, token_ids

from framework import InferRequest

REQUESTS = ["Name a river.", InferRequest(prompt="good night"), InferRequest(prompt="The 7 caf\u00e9s")]


def assert_same_answers(engine, reference, tolerance=1e-3, **fields):
    """Greedy, so that the generators do not matter. Streamed and whole."""
    config = {"temperature": 0, "max_tokens": 16, **fields}
    for request in REQUESTS:
        expected, response = one(reference, request, **config), one(engine, request, **config)
        handle = engine.submit(request, config)
        assert "".join(chunk.text for chunk in handle if chunk.choices[0].index == 0) == expected.text
        for actual in (response, handle.result()):
            assert actual.prompt_token_ids == expected.prompt_token_ids
            assert (token_ids(actual), actual.text) == (token_ids(expected), expected.text)
            assert actual.usage.total_tokens == expected.usage.total_tokens
            choice, wanted = actual.choices[0], expected.choices[0]
            assert (choice.finish_reason, choice.stop_reason) == (wanted.finish_reason, wanted.stop_reason)
            if wanted.logprobs:
                for entry, other in zip(choice.logprobs.content, wanted.logprobs.content, strict=True):
                    assert _numbers(entry) == pytest.approx(_numbers(other), abs=tolerance)


def _numbers(entry):
    return [entry.logprob, *(each.logprob for each in entry.top_logprobs)]


def assert_scores_prompt(engine, model, candidates, tolerance=1e-3):
    for start, live in [(0, False), (3, False), (3, True)]:
        config = {"max_tokens": 2, "n": 2, "prompt_logprobs": candidates, "prompt_logprobs_start": start}
        request = InferRequest(prompt="A river runs, and runs again")
        response = engine.submit(request, config).result() if live else one(engine, request, **config)
        prompt, first = response.prompt_token_ids, max(start, 1)
        with torch.no_grad():
            expected = model(torch.tensor([prompt])).logits[0].float().log_softmax(-1)
        assert response.prompt_logprobs[:first] == [None] * first
        assert [entry.token_id for entry in response.prompt_logprobs[first:]] == prompt[first:]
        for row, entry in zip(expected[first - 1 :], response.prompt_logprobs[first:], strict=False):
            wanted = [row[entry.token_id].item(), *row.topk(candidates).values.tolist()]
            assert _numbers(entry) == pytest.approx(wanted, abs=tolerance)
            if entry.rank is not None:
                assert (row > entry.logprob + tolerance).sum() < entry.rank <= (row > entry.logprob - tolerance).sum()
