"""The reference sampler, against transformers' processors and against probability theory."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from framework.contract import seeds
from framework.sampling import SamplingRules, _uniform, sample


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.integers(1, 60),
    top_p=st.sampled_from([0.2, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    penalty=st.sampled_from([0.7, 1.0, 1.8]),
)
def test_the_rules_apply_in_order(seed, temperature, top_k, top_p, min_p, penalty):
    logits = 2 * torch.randn(1, 50, generator=torch.Generator().manual_seed(seed))
    prompt, output = [1, 2, 2], [2, 3, 3]
    rules = SamplingRules(
        prompt_length=3,
        bias=[(3, 2.0)],
        repetition_penalty=penalty,
        frequency_penalty=0.5,
        presence_penalty=0.25,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        logprobs_mode="processed",
        top_logprobs=50,
    )
    history, scores = torch.tensor([prompt + output]), logits.clone()
    scores[0, 3] += 2
    scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(history, scores)
    scores[0, 2:4] -= torch.tensor([0.75, 1.25])
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(history, scores)
    expected = {index: float(value) for index, value in enumerate(scores[0].log_softmax(0)) if value.isfinite()}
    (token,) = sample(logits, [rules.draw(0, 0, prompt + output)])
    assert dict(token.top) == pytest.approx(expected, abs=1e-4)
    assert token.id in expected


@pytest.mark.parametrize("varied", ["seed", "prompt", "choice", "position"])
def test_draws_follow_the_distribution_along_every_part_of_the_key(varied):
    probabilities, draws = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01]), []
    for number in range(3000):
        part = {"seed": 0, "prompt": 0, "choice": 0, "position": 0} | {varied: number}
        rules = SamplingRules(key=seeds.request_key(part["seed"], [part["prompt"]]))
        draws.append(rules.draw(0, part["choice"], range(part["position"])))
    counts = torch.tensor([token.id for token in sample(probabilities.log()[None], draws)]).bincount(minlength=5)
    expected = probabilities * len(draws)
    assert ((counts - expected) ** 2 / expected).sum() < 18.5  # chi-square, 4 degrees of freedom, p = 0.001


def test_the_noise_is_splitmix64():
    first_outputs_from_zero = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert _uniform(0, torch.arange(3)).tolist() == [((bits >> 12) + 0.5) / 2**52 for bits in first_outputs_from_zero]
