"""Each GPU kernel beside its torch twin, on shapes that fit no tile."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sampling_cases import RULES

from framework import sampling
from framework.sampling import SamplingRules
from framework_native.kernels.cuda import rowwise, sampler
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.cuda.weights import Matrix
from framework_native.scheduling.plan import placeholder

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs"), [(torch.bfloat16, 128, 130), (torch.float16, 70, 33), (torch.float32, 33, 50)]
)
def test_a_rows_matmul_is_right_and_the_same_in_every_batch(gpu, dtype, inputs, outputs):
    rows, weight, bias = (noise(*shape).to(dtype) for shape in ((600, inputs), (outputs, inputs), (outputs,)))
    matrix, matmuls = Matrix(weight.to(gpu.device), bias.to(gpu.device), False), Matmuls(may_use_cublas=False)
    whole = matmuls.linear(rows.to(gpu.device), matrix, in_float32=True)
    expected = torch.nn.functional.linear(rows.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(whole.cpu(), expected, atol=1e-4, rtol=1e-5)
    for count in (1, 65):
        assert torch.equal(matmuls.linear(rows[-count:].to(gpu.device), matrix, in_float32=True), whole[-count:])


@pytest.mark.parametrize(
    ("dtype", "activation", "gated", "twin"),
    [
        (torch.bfloat16, "silu", True, torch.nn.SiLU()),
        (torch.float16, "gelu_tanh", True, torch.nn.GELU("tanh")),
        (torch.float32, "relu", False, torch.nn.ReLU()),
    ],
)
def test_a_fused_activation_has_the_bits_of_a_separate_one(gpu, dtype, activation, gated, twin):
    rows, weight, bias = (noise(*shape).to(gpu.device, dtype) / 3 for shape in ((5, 70), (2 * 41, 70), (2 * 41,)))
    matrix, matmuls = Matrix(weight, bias, gated), Matmuls(may_use_cublas=False)
    fused = matmuls.linear(rows, matrix, activation)
    assert torch.equal(fused, rowwise.activate(matmuls.linear(rows, matrix), activation, gated))
    sums = torch.nn.functional.linear(rows.double(), weight.double(), bias.double())
    expected = twin(sums[:, :41]) * sums[:, 41:] if gated else twin(sums)
    torch.testing.assert_close(fused.double(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def sample(gpu, logits, draws, drawn=None):
    with gpu.active():
        results = sampler.sample(gpu, logits.to(gpu.device).__getitem__, draws, drawn and gpu.upload(np.int32(drawn)))
        return sampler.read_tokens(gpu.download(results)())


def assert_same_tokens(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.id, ours.logprob) == (theirs.id, pytest.approx(theirs.logprob, abs=2e-5))
        assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]
        assert dict(ours.top) == pytest.approx(dict(theirs.top), abs=2e-5)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(RULES, min_size=2, max_size=2), st.sampled_from([9, 9000]), st.booleans())
@example([SamplingRules(top_k=300, top_p=0.9), SamplingRules(top_k=256, logprobs_mode="processed")], 9000, False)
@example([SamplingRules(temperature=1e-30, top_p=0.5), SamplingRules(temperature=1e6, top_k=3)], 9000, False)
@example([SamplingRules(top_k=-1), SamplingRules(top_k=2**31 - 1, top_p=1 - 1e-9)], 9, False)
def test_the_sampler(gpu, rules, size, ties):
    logits = 2 * noise(2, size, seed=rules[0].key % 100) - 9 * ties  # every score negative, for top-k's search
    logits = logits.round() if ties else logits
    draws = [each.draw(row, row, [1, 2, 2, 2, 3, 3]) for row, each in enumerate(rules)]
    assert_same_tokens(sample(gpu, logits, draws), sampling.sample(logits, draws))


def test_the_noise_is_the_cpus_and_draws_may_outnumber_one_launch(gpu, monkeypatch):
    monkeypatch.setattr(sampler, "DRAWS_AT_ONCE", 7)
    logits = noise(3, 9000) / 100  # so flat that the noise alone decides
    draws = [SamplingRules(key=2**64 - 1).draw(row, choice, []) for row in range(3) for choice in range(10)]
    assert_same_tokens(sample(gpu, logits, draws), sampling.sample(logits, draws))


def test_a_penalty_sees_the_token_that_the_host_has_not_read(gpu):
    logits, rules = torch.tensor([[0.0, 3.0, 4.0, 1.0]]), SamplingRules(temperature=0, presence_penalty=2)
    drawn = [[1, 0], [2, 0]]
    draws = [rules.draw(0, 0, [placeholder(index)]) for index in range(2)]
    assert [token.id for token in sample(gpu, logits, draws, drawn)] == [2, 1]


def test_the_sampler_yields_nothing_for_broken_rows_alone(gpu):
    logits = noise(5, 37)
    logits[0, 36], logits[1, 5], logits[2], logits[3, :30] = torch.nan, torch.inf, -torch.inf, -torch.inf
    rules = SamplingRules(top_k=20, ids_without_token=[5, 36], logprobs_mode="raw", top_logprobs=9)
    draws = [*(rules.draw(row, 0, []) for row in range(5)), SamplingRules(ids_without_token=range(37)).draw(4, 0, [])]
    tokens = sample(gpu, logits, draws)
    assert [token is None for token in tokens] == [True, True, True, False, False, True]
    assert_same_tokens(tokens[3:5], sampling.sample(logits, draws[3:5]))
