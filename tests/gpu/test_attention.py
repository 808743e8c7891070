"""Both GPU attentions beside the torch twin, and the bits of ours however it is launched."""

import itertools
from collections import namedtuple
from dataclasses import replace

import pytest
import torch

from framework_native.kernels import reference
from framework_native.kernels.cuda.attention import Splitting, TritonAttention
from framework_native.kernels.cuda.batch import Batch, Buckets, Paging, pack
from framework_native.kernels.operations import Attention
from framework_native.scheduling.cache_layout import CachePlace
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan, embedded_within

Shape = namedtuple("Shape", "block_size kv_heads head_dim")
FIRST = CachePlace(0, 0)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def attend(gpu, kernels, shape, attention, dtype, spans, nan_key=None, images=()):
    """The kernels' result and the reference's, for chunks given as (first position, tokens).

    The rest of the cache is NaN, and table entries behind the window point far outside it.
    """
    needed = [-(-(first + count) // shape.block_size) for first, count in spans]
    blocks = iter(torch.randperm(sum(needed) + 1, generator=torch.Generator().manual_seed(0)).tolist())
    chunks = [
        Chunk(first, [0] * count, [[*itertools.islice(blocks, size)]], embedded_within(images, first, first + count))
        for (first, count), size in zip(spans, needed, strict=True)
    ]
    cache = torch.full((sum(needed) + 1, shape.block_size, 2, shape.kv_heads, shape.head_dim), torch.nan, dtype=dtype)
    queries, expected, query_dim = [], [], shape.head_dim * (2 if attention.latent else 1)
    for chunk in chunks:
        positions = torch.arange(chunk.first_position + len(chunk.tokens))
        seed = len(positions)  # so chunks that end at the same place belong to the same text
        entries = noise(len(positions), *cache.shape[2:], seed=seed).to(dtype)
        entries[positions == (-1 if nan_key is None else nan_key), 0] = torch.nan
        cache[torch.tensor(chunk.tables[0])[positions // shape.block_size], positions % shape.block_size] = entries
        whole = noise(len(positions), attention.query_heads, query_dim, seed=seed + 1)
        queries.append(whole[chunk.first_position :].to(dtype))
        expected.append(reference._attend(queries[-1].float(), entries.float(), attention, chunk.embedded))
        if attention.window is not None:
            freed = max(0, chunk.first_position + 1 - attention.window) // shape.block_size
            chunk.tables[0][:freed] = [-1000] * freed

    rows = list(range(sum(count for _, count in spans)))
    paging = Paging(shape.block_size, (2 if attention.latent else 1,))
    layout, packed = pack(StepPlan(chunks, rows), Buckets([1, 8], [max(needed) + 1]), paging)
    batch = Batch.within(gpu.upload(packed), layout)
    places = batch.selected[: len(rows)].long()
    placed = torch.zeros(layout.rows, attention.query_heads, query_dim, dtype=dtype, device=gpu.device)
    placed[places] = torch.cat(queries).to(gpu.device)
    keys, values = (each.flatten(0, 1).contiguous().to(gpu.device) for each in cache.unbind(2))
    if attention.latent:  # a block of them takes the room of a block of keys and one of values
        keys = cache.flatten(0, 2).to(gpu.device)
    sinks = None if attention.sinks is None else attention.sinks.to(gpu.device)
    output = kernels.for_step(batch.paged[0])(placed, keys, values, replace(attention, sinks=sinks))
    assert output.shape[:2] == placed.shape[:2]
    return output[places].float().cpu(), torch.cat(expected)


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

    shape = Shape(block_size, kv_heads, size)
    kernels = XformersAttention(
        block_size, 210, kv_heads * size + 16, gpu.device, dtype
    )  # too little room to gather all of MIXED at once
    attention = Attention(cache=FIRST, query_heads=kv_heads * group, scale=size**-0.5, window=window)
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
    shape = Shape(block_size, kv_heads, size)
    attention = Attention(cache=FIRST, query_heads=kv_heads * group, scale=size**-0.5, window=window, softcap=softcap)
    results = attend(gpu, TritonAttention(block_size, False), shape, attention, dtype, MIXED)
    torch.testing.assert_close(*results, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("window", [None, 9])
def test_an_image_attends_in_both_directions_with_the_same_bits_after_a_prefix_hit(gpu, window):
    attention = Attention(cache=FIRST, query_heads=2, scale=0.25, window=window, bidirectional=True)
    arguments = gpu, TritonAttention(16, True), Shape(16, 1, 16), attention, torch.float32
    images = [Embedded(215, noise(45, 1)), Embedded(261, noise(3, 1))]  # across tiles of queries, and spans of keys
    whole, expected = attend(*arguments, [(210, 56), (7, 1)], images=images)
    torch.testing.assert_close(whole, expected, atol=TOLERANCE[torch.float32], rtol=0)
    assert torch.equal(attend(*arguments, [(252, 14)], images=images)[0], whole[42:56])


@pytest.mark.parametrize(
    ("dtype", "block_size", "window", "softcap"),
    [(torch.float32, 64, None, None), (torch.float32, 24, 400, 5.0), (torch.bfloat16, 16, 70, None)],
)
def test_a_token_has_the_same_bits_in_every_split_chunk_and_batch(gpu, cuda, dtype, block_size, window, softcap):
    shape = Shape(block_size, 1, 16)
    attention = Attention(cache=FIRST, query_heads=3, scale=0.5, window=window, softcap=softcap)

    def run(spans, **splitting):
        kernels = TritonAttention(block_size, True, Splitting(**splitting))
        output, expected = attend(gpu, kernels, shape, attention, dtype, spans)
        torch.testing.assert_close(output, expected, atol=TOLERANCE[dtype], rtol=0)
        return output.split([count for _, count in spans])

    (prefill,) = run([(760, 40)])  # across the end of a span, in two tiles of queries
    assert not cuda or not cuda.counts["_merge_partials"]
    two_partials = 2 * 3 * (16 + 4) * 4
    launches = [
        ([(799, 1)], {"wanted_programs": 1}),
        ([(799, 1)], {}),
        ([(799, 1)], {"wanted_programs": 3}),  # a program takes several spans
        ([(799, 1)], {"workspace_bytes": two_partials}),  # the first partial is several spans
        ([(3, 1), (799, 1), (790, 10), (0, 2)], {}),
        ([(765, 35)], {"most_tokens": 35}),
    ]
    for spans, splitting in launches:
        for (first, count), output in zip(spans, run(spans, **splitting), strict=True):
            assert first + count < 800 or torch.equal(output, prefill[-count:]), (spans, splitting)
    assert not cuda or cuda.counts["_merge_partials"] == 6


@pytest.mark.parametrize("name", ["xformers", "triton"])
def test_a_nan_key_reaches_the_tokens_that_see_it_however_many_splits_are_empty(gpu, name):
    from framework_native.kernels.cuda.xformers_attention import XformersAttention

    shape, attention = Shape(256, 1, 16), Attention(cache=FIRST, query_heads=2, scale=0.25)
    kernels = (
        XformersAttention(256, 64, 16, gpu.device, torch.float16) if name == "xformers" else TritonAttention(256, False)
    )
    output, _ = attend(gpu, kernels, shape, attention, torch.float16, [(3, 1), (2, 1), (1, 4)], nan_key=3)
    assert output.isnan().flatten(1).float().mean(1).tolist() == [1, 0, 0, 0, 1, 1]


def test_latents_and_sinks_have_the_same_bits_split_or_not(gpu):
    attention = Attention(cache=FIRST, query_heads=3, scale=0.3, latent=20, sinks=3 * noise(3))

    def run(spans, **splitting):
        kernels = TritonAttention(24, True, Splitting(**splitting))
        return attend(gpu, kernels, Shape(24, 1, 13), attention, torch.float32, spans)

    whole, expected = run([(297, 3)], wanted_programs=1)
    torch.testing.assert_close(whole, expected, atol=TOLERANCE[torch.float32], rtol=0)
    assert torch.equal(run([(299, 1)])[0], whole[-1:])
