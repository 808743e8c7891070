"""The bit-for-bit promise on a real model, over the first turns of MT-Bench (lm-sys/FastChat)."""

import json
import os

import pytest
from checks import bits
from public_data import path_or_skip

from framework import load_engine
from framework_native.kernels.choice import instruction_sets

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {"max_tokens": 12, "top_logprobs": 2}
CONFIGS = [COMMON | {"temperature": 0}, COMMON | {"temperature": 0.8, "top_p": 0.95, "seed": 11}]
EVERY = 1 if os.environ.get("FRAMEWORK_TEST_ALL_TURNS") else 4  # all 80 take minutes


@pytest.fixture(scope="module")
def work():
    questions = [json.loads(line)["turns"][0] for line in path_or_skip("mt-bench.jsonl").read_text().splitlines()]
    assert len(questions) == 80
    return [(question, config) for question in questions[::EVERY] for config in CONFIGS]


def together(engine, work):
    return list(map(bits, engine.infer(*zip(*work, strict=True), use_tqdm=False)))


@pytest.fixture(scope="module")
def alone(work):
    with load_engine(MODEL, "native", enable_prefix_caching=False, threads=2) as engine:
        return [together(engine, [each])[0] for each in work]


def test_together_and_with_a_warm_cache(work, alone):
    with load_engine(MODEL, "native", threads=2) as engine:
        assert together(engine, work) == alone
        assert engine.stats().cached_blocks > 200 / EVERY
        assert together(engine, work[::-1]) == alone[::-1]


def test_with_preemption(work, alone):
    with load_engine(MODEL, "native", block_size=4, num_blocks=150, max_num_batched_tokens=100) as engine:
        assert together(engine, work) == alone
        assert engine.stats().preemptions > 0


def test_on_one_thread(work, alone):
    with load_engine(MODEL, "native", threads=1) as engine:
        assert together(engine, work) == alone


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="needs AVX-512")
def test_avx2_and_avx512_agree_in_float32(work):
    with (
        load_engine(MODEL, "native", dtype="float32", kernels="avx2") as narrow,
        load_engine(MODEL, "native", dtype="float32", kernels="avx512") as wide,
    ):
        assert together(narrow, work) == together(wide, work)
