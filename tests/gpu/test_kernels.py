"""Each GPU kernel beside its torch twin, on shapes that fit no tile."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from sampling_cases import RULES

from framework import sampling
from framework.sampling import SamplingRules
from framework_native.kernels import reference
from framework_native.kernels.cuda import sampler
from framework_native.kernels.cuda.attention import TritonAttention
from framework_native.kernels.cuda.batch import Batch, Buckets, pack
from framework_native.kernels.cuda.product import TILES, Product, tiles_agree
from framework_native.kernels.cuda.weights import Matrix
from framework_native.kernels.operations import Attention
from framework_native.kernels.runner import CacheShape
from framework_native.scheduling.plan import Chunk, Plan, placeholder

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs"), [(torch.bfloat16, 128, 130), (torch.float16, 70, 33), (torch.float32, 33, 50)]
)
def test_a_rows_product_is_right_and_the_same_in_every_batch(gpu, dtype, inputs, outputs):
    rows, weight, bias = (noise(*shape).to(dtype) for shape in ((1100, inputs), (outputs, inputs), (outputs,)))
    matrix = Matrix(weight.to(gpu.device), bias.to(gpu.device), False)
    whole = Product()(rows.to(gpu.device), matrix, torch.float32)
    expected = torch.nn.functional.linear(rows.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(whole.cpu(), expected, atol=1e-4, rtol=1e-5)
    assert tiles_agree(gpu.device, dtype)
    for count in (1, TILES[0].most_rows + 1):
        assert torch.equal(Product()(rows[-count:].to(gpu.device), matrix, torch.float32), whole[-count:])


def attend(gpu, kernels, shape, attention, dtype, spans):
    """The kernels' result and the reference's, for chunks given as (first position, tokens), in a cache full of NaN."""
    needed = [-(-(first + count) // shape.block_size) for first, count in spans]
    blocks = iter(torch.randperm(sum(needed) + 1, generator=torch.Generator().manual_seed(0)).tolist())
    chunks = [
        Chunk(first, [0] * count, list(itertools.islice(blocks, size)))
        for (first, count), size in zip(spans, needed, strict=True)
    ]
    cache = torch.full((sum(needed) + 1, shape.block_size, 2, shape.kv_heads, shape.head_dim), torch.nan, dtype=dtype)
    queries, expected = [], []
    for chunk in chunks:
        positions = torch.arange(chunk.first_position + len(chunk.tokens))
        seed = len(positions)  # so chunks that end at the same place belong to the same text
        entries = noise(len(positions), *cache.shape[2:], seed=seed).to(dtype)
        cache[torch.tensor(chunk.blocks)[positions // shape.block_size], positions % shape.block_size] = entries
        whole = noise(len(positions), attention.query_heads, shape.head_dim, seed=seed + 1)
        queries.append(whole[chunk.first_position :].to(dtype))
        expected.append(reference._attend(queries[-1].float(), entries.float(), attention))

    rows = list(range(sum(count for _, count in spans)))
    layout, packed = pack(Plan(chunks, rows), Buckets([1, 8], [max(needed) + 1]), shape.block_size)
    batch = Batch.within(gpu.upload(packed), layout)
    places = batch.selected[: len(rows)].long()
    placed = torch.zeros(layout.rows, attention.query_heads, shape.head_dim, dtype=dtype, device=gpu.device)
    placed[places] = torch.cat(queries).to(gpu.device)
    keys, values = (each.flatten(0, 1).contiguous().to(gpu.device) for each in cache.unbind(2))
    mixed = kernels.for_step(batch)(placed, keys, values, attention)
    assert mixed.shape == placed.shape
    return mixed[places].float().cpu(), torch.cat(expected)


MIXED = [(270, 1), (100, 37), (0, 1), (0, 70), (63, 1), (130, 2)]


@pytest.mark.parametrize(
    ("dtype", "block_size", "kv_heads", "group", "size", "window", "spans"),
    [
        (torch.bfloat16, 64, 2, 4, 128, None, MIXED),
        (torch.float16, 16, 3, 1, 64, 50, MIXED),
        (torch.float16, 96, 1, 20, 16, 1, [(200, 1), (5, 1), (9, 2)]),  # the padding runs past the last row
        (torch.bfloat16, 256, 1, 2, 256, 140, [(600, 1)]),
    ],
)
def test_xformers_attention(gpu, dtype, block_size, kv_heads, group, size, window, spans):
    from framework_native.kernels.cuda.xformers_attention import XformersAttention

    shape = CacheShape(block_size, 1, kv_heads, size)
    kernels = XformersAttention(shape, 210, gpu.device, dtype)  # too little room to gather all of MIXED at once
    attention = Attention(layer=0, query_heads=kv_heads * group, scale=size**-0.5, window=window)
    torch.testing.assert_close(*attend(gpu, kernels, shape, attention, dtype, spans), atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize(
    ("dtype", "block_size", "kv_heads", "group", "size", "window", "softcap"),
    [
        (torch.bfloat16, 64, 2, 4, 128, None, None),
        (torch.float16, 5, 1, 3, 80, 50, 2.0),
        (torch.float32, 1, 2, 1, 10, 1, None),
        (torch.float32, 200, 1, 2, 256, 130, 30.0),
    ],
)
def test_our_own_attention(gpu, dtype, block_size, kv_heads, group, size, window, softcap):
    shape = CacheShape(block_size, 1, kv_heads, size)
    attention = Attention(layer=0, query_heads=kv_heads * group, scale=size**-0.5, window=window, softcap=softcap)
    results = attend(gpu, TritonAttention(block_size, False), shape, attention, dtype, MIXED)
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_invariant_attention_gives_a_token_the_same_bits_in_any_chunk(gpu, dtype, window):
    shape, attention = CacheShape(16, 1, 1, 64), Attention(layer=0, query_heads=3, scale=0.125, window=window)
    mixed, _ = attend(gpu, TritonAttention(16, True), shape, attention, dtype, [(0, 200), (137, 63), (199, 1)])
    whole, tail, last = mixed.split([200, 63, 1])
    assert torch.equal(tail, whole[-63:]) and torch.equal(last, whole[-1:])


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
