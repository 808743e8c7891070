import pytest
import tiny
import torch
from checks import ids, logprobs_of, one, oracle_logits

from framework import InvalidRequestError, UnsupportedError

PROMPT = ids(tiny.random_ids(12) * 3)
CONFIG = {"seed": 1, "max_tokens": 8, "temperature": 0.7, "return_sampling_mask": True}


@pytest.mark.parametrize(
    "cut", [{"top_k": 5}, {"top_p": 0.6, "top_k": 40}, {"min_p": 0.5}, {"regex": "[a-c] good night [0-9]"}], ids=str
)
def test_a_trainer_that_normalises_over_the_mask_gets_the_processed_logprobs(engine, model, cut):
    response = one(engine, PROMPT, **CONFIG, **cut, logprobs_mode="processed", top_logprobs=256)
    (choice,) = response.choices
    assert choice.sampling_mask == [
        sorted(top.token_id for top in each.top_logprobs) for each in choice.logprobs.content
    ]
    rows = zip(oracle_logits(model, response) / 0.7, choice.sampling_mask, choice.token_ids, strict=True)
    expected = torch.stack([logits[mask].log_softmax(0)[mask.index(token)] for logits, mask, token in rows])
    torch.testing.assert_close(logprobs_of(response), expected, atol=1e-3, rtol=0)

    handle, plain = (
        engine.submit(PROMPT, CONFIG | cut),
        one(engine, PROMPT, **CONFIG | cut | {"return_sampling_mask": False}),
    )
    assert [mask for chunk in handle for mask in chunk.choices[0].sampling_mask] == choice.sampling_mask
    assert plain.choices[0].sampling_mask is None
    assert "regex" in cut or plain.choices[0].token_ids == choice.token_ids


def test_a_mask_that_would_say_nothing_is_refused(engine):
    for config, error in [
        ({}, InvalidRequestError),
        ({"top_k": 3, "temperature": 0}, InvalidRequestError),
        ({"top_k": 3, "best_of": 2}, UnsupportedError),
    ]:
        with pytest.raises(error, match="return_sampling_mask"):
            one(engine, PROMPT, **CONFIG | config)
