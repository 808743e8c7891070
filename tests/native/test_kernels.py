"""Each compiled kernel beside its torch twin, on shapes that fit no vector."""

import math
import os
import signal
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from quantised_cases import SCHEMES, needs_supergroups, random_weight
from sampling_cases import RULES

from framework.sampling import SamplingRules, sample
from framework_native.kernels.choice import instruction_sets
from framework_native.kernels.cpu import CpuKernels
from framework_native.kernels.operations import Attention, Convolution, Mixture, Rope
from framework_native.kernels.quantised import Factors, QuantisedWeight
from framework_native.kernels.reference import ReferenceKernels
from framework_native.kernels.weights import Weight
from framework_native.scheduling.cache_layout import NO_BLOCK, CacheLayout, CachePlace, Paged, State
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan, embedded_within

pytestmark = pytest.mark.parametrize("name", instruction_sets())

ARITHMETIC = st.sampled_from([torch.float32, torch.bfloat16])
FIRST = CachePlace(0, 0)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def matrix_of(kernels, parts, *more, **named):
    return kernels.matrix([Weight.of(part) if torch.is_tensor(part) else part for part in parts], *more, **named)


def attended(operations, qkv, angles, attention):
    return operations.attend(operations.write_kv(qkv, angles, attention), attention)


def runner_for(kernels, table, compute, specs=None, block_size=1, blocks=1):
    """Runs `compute(operations, rows)` on the rows of `table` that each token names."""
    embedding = matrix_of(kernels, [table])
    model = SimpleNamespace(
        forward=lambda operations, after_layer=None: operations.select(
            compute(operations, operations.embed(embedding, None))
        ),
        logits=lambda operations, hidden: hidden,
    )
    cache = CacheLayout.of([specs or [Paged(1, 2)]], block_size, kernels.dtype.itemsize).with_blocks(blocks)
    return kernels.runner(model, cache, max_tokens=len(table) if torch.is_tensor(table) else table.outputs)


def run(runner, chunks):
    count = sum(len(chunk.tokens) for chunk in chunks)
    runner.forward(StepPlan(chunks, list(range(count))))
    return torch.cat([runner.compute_logits(range(at, min(at + 64, count))).clone() for at in range(0, count, 64)])


@given(
    rows=st.integers(1, 14) | st.integers(90, 210),
    inputs=st.integers(2, 150),
    outputs=st.integers(1, 150),
    stored=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    dtype=ARITHMETIC,
    activation=st.sampled_from(["none", "silu", "gelu_tanh", "relu", "relu2", "gelu", "clamped_swiglu"]),
    norm=st.sampled_from([None, "rms", "layer"]),
    extras=st.sets(st.sampled_from(["gate", "bias", "residual", "transposed", "int8"])),
)
def test_matmuls(name, rows, inputs, outputs, stored, dtype, activation, norm, extras):
    parts = [
        (noise(outputs, inputs, seed=seed) / math.sqrt(inputs)).to(stored) for seed in range(1 + ("gate" in extras))
    ]
    parts = [part.T.contiguous().T for part in parts] if "transposed" in extras else parts

    def result(kernels, *pieces):
        matrix = matrix_of(kernels, parts, noise(outputs * len(parts)) if "bias" in extras else None, "gate" in extras)
        normer = norm and kernels.norm(
            noise(inputs), noise(inputs, seed=1) if norm == "layer" else None, 0.1, norm == "layer"
        )
        other = matrix_of(kernels, [noise(rows, outputs, seed=2)])

        def compute(operations, hidden):
            residual = operations.embed(other, None) if "residual" in extras else None
            return operations.linear(hidden, matrix, norm=normer, activation=activation, residual=residual)

        runner = runner_for(kernels, noise(rows, inputs, seed=3).to(stored), compute)
        return torch.cat([run(runner, [Chunk(0, list(piece), [[0]])]) for piece in pieces if piece])

    int8 = "int8" in extras
    whole = result(CpuKernels(name, dtype, 3, int8), range(rows))
    # After a norm, a last-bit difference can tip the rounding to bf16 or int8.
    tolerance = 3e-2 if (int8 or dtype == torch.bfloat16) and norm else 2e-5
    torch.testing.assert_close(
        whole, result(ReferenceKernels(dtype, int8), range(rows)), atol=tolerance, rtol=tolerance
    )
    assert torch.equal(whole, result(CpuKernels(name, dtype, 1, int8), range(1), range(1, rows)))


@pytest.mark.parametrize(("rows", "inputs"), [(264, 70), (530, 70), (13, 2049), (110, 4200)])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(torch.float32,) * 2, (torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2],
)
def test_tall_bands_and_sliced_panels(name, rows, inputs, stored, dtype):
    parts = [(noise(70, inputs, seed=seed) / math.sqrt(inputs)).to(stored) for seed in range(2)]

    def result(kernels, pieces):
        matrix = matrix_of(kernels, parts, gated=True)
        runner = runner_for(kernels, noise(rows, inputs, seed=2), lambda operations, x: operations.linear(x, matrix))
        return torch.cat([run(runner, [Chunk(0, piece.tolist(), [[0]])]) for piece in torch.arange(rows).chunk(pieces)])

    in_single_tiles = result(CpuKernels(name, dtype, 1), rows // 4)
    torch.testing.assert_close(in_single_tiles, result(ReferenceKernels(dtype), 1), atol=5e-5, rtol=5e-5)
    for threads in (1, 16):
        assert torch.equal(in_single_tiles, result(CpuKernels(name, dtype, threads), 1))


def test_a_long_float_part_beside_a_quantised_one(name):
    parts = [(noise(40, 2304) / 48).bfloat16(), random_weight(next(iter(SCHEMES)), 40, 2304)]
    for dtype in (torch.float32, torch.bfloat16):
        check_quantised(name, parts, 27, dtype, int8=False)


def check_quantised(name, parts, rows, dtype, int8, gated=False, normed=False):
    inputs, outputs = parts[-1].inputs, sum(len(part) if torch.is_tensor(part) else part.outputs for part in parts)

    def result(kernels, *pieces):
        matrix = matrix_of(kernels, parts, noise(outputs), gated)
        norm = kernels.norm(noise(inputs), None, 0.1, False) if normed else None
        runner = runner_for(
            kernels, noise(rows, inputs), lambda operations, hidden: operations.linear(hidden, matrix, norm=norm)
        )
        return torch.cat([run(runner, [Chunk(0, list(piece), [[0]])]) for piece in pieces if piece])

    whole = result(CpuKernels(name, dtype, 3, int8), range(rows))
    tolerance = 3e-2 if (int8 or dtype == torch.bfloat16) and normed else 2e-4 if dtype == torch.bfloat16 else 4e-5
    expected = result(ReferenceKernels(dtype, int8), range(rows))
    torch.testing.assert_close(whole, expected, rtol=0, atol=tolerance * expected.std(correction=0).item() + 1e-6)
    assert torch.equal(whole, result(CpuKernels(name, dtype, 1, int8), range(1), range(1, rows)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_matmuls(name, scheme):
    weight = random_weight(scheme, 70, 512 if needs_supergroups(scheme) else 331)
    for dtype, int8 in [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)]:
        check_quantised(name, [weight], 15, dtype, int8)


@given(
    schemes=st.lists(st.sampled_from(list(SCHEMES)), min_size=1, max_size=3),
    sizes=st.lists(st.integers(2, 70) | st.just(64), min_size=4, max_size=4),
    rows=st.integers(1, 18) | st.just(101),
    inputs=st.integers(2, 600),
    dtype=ARITHMETIC,
    extras=st.sets(st.sampled_from(["gate", "floats", "norm", "int8"])),
)
def test_parts_of_different_schemes(name, schemes, sizes, rows, inputs, dtype, extras):
    inputs = -(-inputs // 256) * 256 if any(map(needs_supergroups, schemes)) else inputs
    if "gate" in extras:
        schemes, sizes = (schemes * 2)[: 2 - ("floats" in extras)], sizes[:1] * 4
    parts = [noise(sizes[-1], inputs) / math.sqrt(inputs)] if "floats" in extras else []
    parts += [random_weight(scheme, sizes[at], inputs, seed=at) for at, scheme in enumerate(schemes)]
    check_quantised(name, parts, rows, dtype, "int8" in extras, "gate" in extras, "norm" in extras)


@pytest.mark.parametrize("int8", [False, True])
def test_weights_that_were_quantised_are_not_rounded_again(name, int8):
    weight = Weight("float32", noise(5, 40), was_quantised=True)
    for kernels in CpuKernels(name, torch.bfloat16, 1, int8), ReferenceKernels(torch.bfloat16, int8):
        runner = runner_for(kernels, weight, lambda _, hidden: hidden)
        assert torch.equal(run(runner, [Chunk(0, list(range(5)), [[0]])]), weight.data)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_embedding_gives_the_exact_values(name, scheme):
    table = random_weight(scheme, 37, 512 if needs_supergroups(scheme) else 331)
    runner = runner_for(CpuKernels(name, torch.bfloat16, 1, int8=True), table, lambda _, hidden: hidden)
    assert torch.equal(run(runner, [Chunk(0, list(range(37)), [[0]])]), table.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 2])
def test_every_fp8_code_is_multiplied_exactly(name, dtype, rows):
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    weight, kernels = QuantisedWeight(codes, 8, "e4m3", 1, Factors(torch.ones(256, 1))), CpuKernels(name, dtype, 1)
    matrix = kernels.matrix([weight])
    runner = runner_for(kernels, torch.ones(rows, 1), lambda operations, hidden: operations.linear(hidden, matrix))
    result = run(runner, [Chunk(0, list(range(rows)), [[0]])])
    torch.testing.assert_close(result, weight.values().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@settings(max_examples=100)
@given(
    length=st.integers(2, 40) | st.integers(120, 400),
    head_dim=st.sampled_from([2, 10, 16, 64, 80]),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3, 7, 50]),
    block_size=st.sampled_from([1, 5, 16, 24, 200]),
    window=st.sampled_from([None, 1, 7, 128, 150]),
    dtype=ARITHMETIC,
    rotate=st.booleans(),
    softcap=st.sampled_from([None, None, 0.5, 50.0]),
    cut=st.floats(0, 1),
)
def test_attention(name, length, head_dim, kv_heads, group, block_size, window, dtype, rotate, softcap, cut):
    table = noise(length + 1, (group + 2) * kv_heads * head_dim)
    table[length] = torch.nan

    def result(kernels, block_size, ends):
        norm = kernels.norm(1 + noise(head_dim) / 10, None, 0.1, False) if rotate else None
        attention = Attention(
            cache=CachePlace(0, 1),
            query_heads=group * kv_heads,
            scale=head_dim**-0.5,
            window=window,
            softcap=softcap,
            query_norm=norm,
            key_norm=norm,
        )
        rope = Rope(tuple(0.7**index for index in range(head_dim // 2)), 1.1)
        count = -(-length // block_size)
        runner = runner_for(
            kernels,
            table,
            lambda operations, qkv: attended(operations, qkv, operations.angles(rope) if rotate else None, attention),
            [Paged(kv_heads, head_dim, window)] * 2,
            block_size,
            count,
        )
        blocks = torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
        run(runner, [Chunk(0, [length] * length, [blocks])])  # leaves NaN in every slot
        pieces = [range(start, end) for start, end in zip([0, *ends], ends, strict=False) if start < end]
        results = []
        for piece in pieces:
            freed = max(0, piece.start + 1 - window) // block_size if window else 0
            results.append(run(runner, [Chunk(piece.start, list(piece), [[NO_BLOCK] * freed + blocks[freed:]])]))
        return torch.cat(results)

    whole = result(CpuKernels(name, dtype, 1), 16, [length])
    # Dot products round the queries and the weights too.
    tolerance = 3e-2 if dtype == torch.bfloat16 and (rotate or instruction_sets()[name]) else 3e-5
    torch.testing.assert_close(whole, result(ReferenceKernels(dtype), block_size, [length]), atol=tolerance, rtol=0)
    ends = [int(cut * (length - 2)), length - 2, length - 1, length]
    assert torch.equal(whole, result(CpuKernels(name, dtype, 3), block_size, ends))


@pytest.mark.parametrize(("head_dim", "group", "window"), [(2, 100, None), (33, 2, 40), (72, 1, None), (258, 3, 40)])
def test_images_and_sinks_in_bfloat16(name, head_dim, group, window):
    table = noise(171, (group + 2) * head_dim).bfloat16().float()
    table[170] = torch.nan
    images = [Embedded(start, table[start:end].numpy()) for start, end in [(3, 8), (101, 150)]]

    def result(kernels, block_size, *ends):
        sinks, blocks = kernels.vector(3 * noise(group)), list(range(-(-170 // block_size)))[::-1]
        attention = Attention(
            cache=FIRST, query_heads=group, scale=head_dim**-0.5, window=window, sinks=sinks, bidirectional=True
        )
        runner = runner_for(
            kernels,
            table,
            lambda operations, qkv: attended(operations, qkv, None, attention),
            [Paged(1, head_dim)],
            block_size,
            len(blocks),
        )
        runner.forward(StepPlan([Chunk(0, [170] * 170, [blocks])], []))  # leaves NaN in every slot
        pieces = zip((0, *ends), ends, strict=False)
        chunks = [Chunk(a, list(range(a, b)), [blocks], embedded_within(images, a, b)) for a, b in pieces]
        return torch.cat([run(runner, [chunk]) for chunk in chunks])

    whole = result(CpuKernels(name, torch.bfloat16, 1), 16, 170)
    torch.testing.assert_close(whole, result(ReferenceKernels(torch.bfloat16), 16, 170), atol=3e-2, rtol=0)
    assert torch.equal(whole, result(CpuKernels(name, torch.bfloat16, 16), 7, 9, 101, 169, 170))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("broken", "value"), [(1, torch.nan), (20, torch.inf), (131, -torch.inf), (132, torch.nan)])
def test_a_broken_token_reaches_only_those_that_see_it(name, dtype, broken, value):
    table, window = noise(151, 5 * 10), 7
    table[150] = value
    attention = Attention(cache=FIRST, query_heads=3, scale=0.3, window=window)
    runner = runner_for(
        CpuKernels(name, dtype, 1),
        table,
        lambda operations, qkv: attended(operations, qkv, None, attention),
        [Paged(1, 10)],
        block_size=5,
        blocks=30,
    )
    clean, spoiled = (
        run(runner, [Chunk(0, [token if at == broken else at for at in range(150)], [list(range(30))])])
        for token in (broken, 150)
    )
    sees = torch.tensor([broken <= at < broken + window for at in range(150)])
    assert torch.equal(spoiled[~sees], clean[~sees])
    assert not spoiled[sees].isfinite().any()


@given(
    # For each sequence: the earlier one that it branches from, where, its own tokens, and those of its last step.
    branches=st.lists(
        st.tuples(st.integers(0, 9), st.integers(100, 420), st.integers(0, 140), st.integers(1, 5)),
        min_size=2,
        max_size=9,
    ),
    group=st.sampled_from([1, 3, 20]),
    block_size=st.sampled_from([5, 16, 200]),
    window=st.sampled_from([None, None, 150]),
    dtype=ARITHMETIC,
    threads=st.sampled_from([1, 3]),
)
def test_sequences_that_share_blocks_get_the_bits_that_they_get_alone(
    name, branches, group, block_size, window, dtype, threads
):
    table, head_dim = noise(600, (group + 2) * 10), 10
    attention = Attention(cache=FIRST, query_heads=group, scale=0.3, window=window)
    runner = runner_for(
        CpuKernels(name, dtype, threads),
        table,
        lambda operations, qkv: attended(operations, qkv, None, attention),
        [Paged(1, head_dim)],
        block_size,
        blocks=1200,
    )
    tables, last_steps, free = [[]], [], iter(range(1200))
    for number, (parent, at, own, last) in enumerate(branches):
        blocks = tables[parent % len(tables)][: at // block_size]
        start, end = len(blocks) * block_size, at + own
        blocks += [next(free) for _ in range(-(-(end + last) // block_size) - len(blocks))]
        ids = [(7 * position + number) % len(table) for position in range(end + last)]
        runner.forward(StepPlan([Chunk(start, ids[start:end], [blocks])], []))
        tables.append(blocks[: end // block_size])
        last_steps.append(Chunk(end, ids[end:], [blocks]))
    together = run(runner, last_steps)
    assert torch.equal(together, torch.cat([run(runner, [chunk]) for chunk in last_steps]))
    some = list(range(1, len(together), 3))
    runner.forward(StepPlan(last_steps[::-1], []))  # leaves other values in the buffers
    runner.forward(StepPlan(last_steps, some))
    assert torch.equal(runner.compute_logits(range(len(some))), together[some])


@pytest.mark.parametrize(
    ("heads", "latent", "turning", "block_size", "dtype"),
    [(3, 10, 6, 5, torch.float32), (20, 70, 2, 200, torch.bfloat16), (100, 32, 16, 16, torch.float32)],
)
def test_latent_attention_with_sinks(name, heads, latent, turning, block_size, dtype):
    widths = heads * latent, heads * turning, latent + turning
    table, count = noise(271, sum(widths)), -(-270 // block_size)
    table[270], blocks = torch.nan, list(range(count))[::-1]

    def runner_of(kernels):
        sinks = kernels.vector(3 * noise(heads))
        attention = Attention(cache=FIRST, query_heads=heads, scale=0.2, latent=latent, sinks=sinks)

        def compute(operations, rows):
            parts = [operations.columns(rows, [range(sum(widths[:at]), sum(widths[: at + 1]))]) for at in range(3)]
            angles = operations.angles(Rope((0.1,) * (turning // 2)))
            return operations.attend(operations.write_latent(*parts, angles, attention, heads == 3), attention)

        runner = runner_for(kernels, table, compute, [Paged(1, widths[2] // 2)], block_size, count)
        runner.forward(StepPlan([Chunk(0, [270] * 270, [blocks])], []))  # leaves NaN in every slot
        return runner

    def pieces(runner, *ends):
        return torch.cat(
            [run(runner, [Chunk(a, list(range(a, b)), [blocks])]) for a, b in zip((0, *ends), ends, strict=False)]
        )

    whole, runner = pieces(runner_of(CpuKernels(name, dtype, 1)), 270), runner_of(CpuKernels(name, dtype, 3))
    tolerance = 3e-2 if dtype == torch.bfloat16 else 3e-5
    torch.testing.assert_close(whole, pieces(runner_of(ReferenceKernels(dtype)), 270), atol=tolerance, rtol=0)
    assert torch.equal(whole, pieces(runner, 37, 268, 269, 270))
    assert torch.equal(whole[[260, 269]], run(runner, [Chunk(at, [at], [blocks]) for at in (260, 269)]))  # one prefix


@settings(max_examples=30)
@given(
    length=st.integers(2, 30),
    channels=st.sampled_from([1, 7, 48, 531]),
    taps=st.integers(2, 5),
    biased=st.booleans(),
    cut=st.floats(0, 1),
)
def test_short_convolution(name, length, channels, taps, biased, cut):
    table, weights, bias = noise(length, 3 * channels), noise(taps, channels, seed=1), noise(channels, seed=2)
    ids, cut = list(range(length)), 1 + int(cut * (length - 2))

    def chunk(start, end, read, writes):
        return Chunk(start, ids[start:end], [[read, *(writes.get(each + 1, NO_BLOCK) for each in ids[start:end])]])

    def results(kernels):
        conv = Convolution(
            cache=CachePlace(0, 1),
            weights=kernels.vector(weights.flatten()),
            bias=kernels.vector(bias) if biased else None,
        )
        runner = runner_for(
            kernels,
            table.repeat(2, 1),
            lambda operations, rows: operations.short_conv(rows, conv),
            [State((taps - 1) * channels)] * 2,
        )
        whole = run(runner, [chunk(0, length, NO_BLOCK, {cut: 0})])
        forks = run(runner, [chunk(cut, length, 0, {length: 1}), chunk(cut, length, 0, {})])
        in_place = [run(runner, [chunk(each, each + 1, 0, {each + 1: 0})]) for each in ids[cut:]]
        return whole, forks, torch.cat(in_place)

    before, after, values = table.chunk(3, dim=1)
    padded = torch.nn.functional.pad((before * values).T, (taps - 1, 0))
    expected = after * torch.conv1d(padded, weights.T[:, None], bias if biased else None, groups=channels).T
    for kernels in (ReferenceKernels(torch.float32), CpuKernels(name, torch.float32, 3)):
        whole, forks, in_place = results(kernels)
        torch.testing.assert_close(whole, expected, atol=2e-5, rtol=2e-5)
        torch.testing.assert_close(torch.cat([forks, in_place]), whole[cut:].repeat(3, 1))
    assert torch.equal(torch.cat([forks, in_place]), whole[cut:].repeat(3, 1))


@pytest.mark.parametrize("table", [[NO_BLOCK], [NO_BLOCK, 99], [-2, 0]])
def test_a_state_outside_the_cache_is_refused(name, table):
    kernels = CpuKernels(name, torch.float32, 1)
    conv = Convolution(cache=FIRST, weights=kernels.vector(noise(4)))
    runner = runner_for(kernels, noise(1, 6), lambda operations, rows: operations.short_conv(rows, conv), [State(2)])
    with pytest.raises(ValueError, match="block"):
        run(runner, [Chunk(0, [0], [table])])


def test_a_cap_is_accurate_at_every_size_and_keeps_nan(name):
    sizes = torch.cat([torch.logspace(-8, 4, 997), torch.tensor([0, torch.inf, torch.nan])])
    table = torch.stack([sizes, -sizes])
    runner = runner_for(CpuKernels(name, torch.float32, 1), table, lambda operations, rows: operations.cap(rows, 30))
    expected = ((table.double() / 30).tanh() * 30).float()
    torch.testing.assert_close(run(runner, [Chunk(0, [0, 1], [[]])]), expected, atol=0, rtol=4e-7, equal_nan=True)


@settings(max_examples=30)
@given(
    rows=st.integers(2, 9) | st.integers(100, 250),
    width=st.integers(2, 70),
    count=st.integers(3, 40),
    chosen=st.integers(1, 3),
    held=st.sampled_from([slice(0, None), slice(1, 2)]),
    normalised=st.booleans(),
)
def test_experts(name, rows, width, count, chosen, held, normalised):
    table = noise(rows, width)
    table[0] = torch.nan

    def result(kernels, *pieces):
        seeds = range(count)[held]
        mixture = Mixture(
            router=matrix_of(kernels, [noise(count, width, seed=1) / math.sqrt(width)]),
            chosen=chosen,
            normalised=normalised,
            first=held.start,
            mlp_in=[matrix_of(kernels, list(noise(2, 37, width, seed=seed) / 8), gated=True) for seed in seeds],
            mlp_out=[matrix_of(kernels, [noise(width, 37, seed=seed) / 8]) for seed in seeds],
        )
        norm = kernels.norm(noise(width), None, 0.1, False)

        def compute(operations, hidden):
            return operations.fold(operations.experts(hidden, mixture, norm, "silu"), chosen, hidden)

        runner = runner_for(kernels, table, compute)
        return torch.cat([run(runner, [Chunk(0, list(piece), [[0]])]) for piece in pieces])

    whole = result(CpuKernels(name, torch.float32, 3), range(rows))
    torch.testing.assert_close(
        whole, result(ReferenceKernels(torch.float32), range(rows)), atol=2e-5, rtol=2e-5, equal_nan=True
    )
    assert torch.equal(
        whole[1:], result(CpuKernels(name, torch.float32, 1), range(2), *[range(2, rows)] * (rows > 2))[1:]
    )


def test_angles_are_exact_far_into_a_context(name):
    rope = Rope(tuple(10_000.0 ** (-index / 32) for index in range(32)))
    runner = runner_for(CpuKernels(name, torch.float32, 1), noise(64, 2), lambda operations, _: operations.angles(rope))
    angles = (torch.arange(4_000_000, 4_000_064).float()[:, None] * torch.tensor(rope.frequencies)).double()
    expected = torch.cat([angles.cos(), angles.sin()], dim=1).float()
    torch.testing.assert_close(run(runner, [Chunk(4_000_000, [0] * 64, [[]])]), expected, atol=1e-7, rtol=0)


def test_every_half_precision_embedding_is_widened_exactly(name):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).reshape(64, -1)
    runner = runner_for(CpuKernels(name, torch.float32, 1), table, lambda _, rows: rows)
    torch.testing.assert_close(
        run(runner, [Chunk(0, list(range(64)), [[]])]), table.float(), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("exponents", [7, 8, 9, 100])
def test_bfloat16_weights_are_kept_exactly_whatever_their_spread(name, rows, exponents):
    """Up to 8 pairs of exponents fit a block's table, with both signs."""
    sizes = 4.0 ** torch.randint(exponents, (70, 96), generator=torch.Generator().manual_seed(0)).sub(50)
    weights = (noise(70, 96).sign() * sizes * (0.5 + noise(70, 96, seed=1).abs().clamp(max=1.4))).bfloat16()
    for dtype in (torch.float32, torch.bfloat16):
        kernels = CpuKernels(name, dtype, 1)
        matrix = matrix_of(kernels, [weights.flip(0)])
        for first, last in ((0, 3), (3, 70)):
            kernels.write_weights(matrix, first, Weight.of(weights[first:last]))
        runner = runner_for(kernels, torch.eye(96), lambda operations, x, m=matrix: operations.linear(x, m))
        pieces = torch.arange(96).split(rows)
        assert torch.equal(torch.cat([run(runner, [Chunk(0, x.tolist(), [[]])]) for x in pieces]), weights.T.float())
    runner = runner_for(kernels, weights, lambda _, rows: rows)
    assert torch.equal(run(runner, [Chunk(0, list(range(70)), [[]])]), weights.float())


def sample_compiled(name, logits, draws):
    runner = runner_for(CpuKernels(name, torch.float32, 2), logits, lambda _, rows: rows)
    run(runner, [Chunk(0, list(range(len(logits))), [[]])])
    return runner.sample(draws)


@given(RULES, st.integers(9, 3000), st.booleans())
def test_the_sampler(name, rules, size, ties):
    logits = 2 * noise(4, size, seed=size)
    logits = logits.round() if ties else logits
    draws = [rules.draw(row, choice, [1, 2, 2, 2, 3, 3]) for row in range(4) for choice in range(2)]
    for actual, expected in zip(sample_compiled(name, logits, draws), sample(logits, draws), strict=True):
        assert (actual.id, actual.logprob) == (expected.id, pytest.approx(expected.logprob, abs=1e-5))
        assert [token for token, _ in actual.top] == [token for token, _ in expected.top]
        assert dict(actual.top) == pytest.approx(dict(expected.top), abs=1e-5)


def test_the_sampler_yields_nothing_for_broken_rows_alone(name):
    logits = noise(5, 37)
    logits[0, 36], logits[1, 5], logits[2], logits[3, :30] = torch.nan, torch.inf, -torch.inf, -torch.inf
    draws = [SamplingRules(top_p=0.9).draw(row, 0, []) for row in range(5)]
    draws.append(SamplingRules(ids_without_token=range(37)).draw(4, 0, []))
    for tokens in (sample_compiled(name, logits, draws), sample(logits, draws)):
        assert [token is None for token in tokens] == [True, True, True, False, False, True]


@pytest.mark.parametrize(
    "chunk", [Chunk(0, [2], [[0]]), Chunk(0, [0], [[1]]), Chunk(1, [0], [[0]]), Chunk(0, [0] * 3, [[0] * 3])]
)
def test_a_plan_outside_the_buffers_is_refused(name, chunk):
    attention = Attention(cache=FIRST, query_heads=1, scale=1)
    kernels = CpuKernels(name, torch.float32, 1)
    runner = runner_for(kernels, noise(2, 6), lambda operations, qkv: attended(operations, qkv, None, attention))
    with pytest.raises(ValueError, match=r"embedding|block|rows"):
        run(runner, [chunk])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_drop_the_kernels(name):
    kernels = CpuKernels(name, torch.float32, 8)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        del kernels
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
