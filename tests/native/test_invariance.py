"""The bit-for-bit promise, on tiny models."""

import pytest
import tiny
import torch
from checks import bits, ids, is_idle, one
from hypothesis import given, settings
from hypothesis import strategies as st

from framework import load_engine
from framework_native.kernels.choice import instruction_sets

PREFIX = tiny.random_ids(140)
REQUESTS = [ids(PREFIX[:shared] + tiny.random_ids(own, own)) for shared in (0, 32, 140) for own in (1, 16, 45)]
CONFIGS = [
    {"seed": index, "temperature": index % 3 / 2, "n": 1 + index % 4, "max_tokens": 30, "top_logprobs": 3}
    | ({"top_p": 0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.1} if index % 2 else {})
    for index in range(len(REQUESTS))
]


@pytest.fixture(
    scope="module",
    params=[
        ("llama", {}, "float32"),
        ("mistral", {"sliding_window": 50}, "bfloat16"),
        ("gpt2", {}, "float32"),
        ("lfm2", tiny.DISTINCTIVE["lfm2"], "float32"),
    ],
    ids=lambda case: case[0],
)
def case(request, tmp_path_factory):
    family, model_settings, dtype = request.param
    folder = tiny.save(tmp_path_factory.mktemp(family), tiny.random_model(family, **model_settings))
    with load_engine(folder, "native", dtype=dtype, threads=1, enable_prefix_caching=False) as engine:
        assert engine.info.batch_invariant, "the compiled kernels are missing"
        return (
            folder,
            dtype,
            [bits(one(engine, request, **config)) for request, config in zip(REQUESTS, CONFIGS, strict=True)],
        )


@settings(max_examples=18)
@given(
    order=st.permutations(range(len(REQUESTS))),
    block_size=st.sampled_from([1, 4, 16, 24, 128]),
    pool_tokens=st.sampled_from([256, 400, 8192]),
    max_num_batched_tokens=st.sampled_from([3, 37, 512]),
    max_num_seqs=st.sampled_from([2, 256]),
    threads=st.integers(1, 4),
    enable_prefix_caching=st.booleans(),
)
def test_nothing_about_scheduling_changes_a_bit(case, order, pool_tokens, **options):
    folder, dtype, alone = case
    with load_engine(
        folder, "native", dtype=dtype, num_blocks=pool_tokens // options["block_size"], **options
    ) as engine:
        for _ in ("cold", "warm"):
            responses = engine.infer([REQUESTS[i] for i in order], [CONFIGS[i] for i in order], use_tqdm=False)
            assert list(map(bits, responses)) == [alone[i] for i in order]
        assert is_idle(engine)


@pytest.mark.parametrize("family", tiny.DISTINCTIVE)
def test_every_family_keeps_its_bits(tmp_path, family):
    folder = tiny.save(tmp_path, tiny.distinctive_model(family))
    alone = {"threads": 1, "max_num_seqs": 1, "enable_prefix_caching": False}
    crowded = {"threads": 3, "block_size": 7, "num_blocks": 40, "max_num_batched_tokens": 37}
    configs = [config | {"max_tokens": 5} for config in CONFIGS]
    for dtype in ("float32", "bfloat16"):
        results = []
        other = [*instruction_sets()][-1] if dtype == "float32" else "auto"
        for options in (alone, crowded | {"kernels": other}):
            with load_engine(folder, "native", dtype=dtype, **options) as engine:
                results.append(list(map(bits, engine.infer(REQUESTS, configs))))
        assert results[0] == results[1]


def test_more_rows_than_one_chunk_of_logits(case):
    folder, dtype, alone = case
    with load_engine(folder, "native", dtype=dtype) as engine:
        assert list(map(bits, engine.infer(REQUESTS * 10, CONFIGS * 10))) == alone * 10


def test_another_librarys_denormal_mode_changes_nothing(tmp_path):
    model = tiny.random_model()
    with torch.no_grad():  # denormal weights meet huge activations
        model.model.norm.weight *= 2.0**124
        model.lm_head.weight *= 2.0**-126
    folder = tiny.save(tmp_path, model)

    def answer():  # new threads inherit the mode
        with load_engine(folder, "native") as engine:
            return bits(one(engine, "Hi", **CONFIGS[0]))

    expected = answer()
    torch.set_flush_denormal(True)
    try:
        assert answer() == expected
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="this processor has one instruction set")
def test_float32_bits_are_the_same_on_every_instruction_set(case):
    results = []
    for kernels in instruction_sets():
        with load_engine(case[0], "native", dtype="float32", kernels=kernels) as engine:
            results.append(list(map(bits, engine.infer(REQUESTS, CONFIGS))))
    assert results[0] == results[1]
