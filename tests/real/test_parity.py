"""Real checkpoints beside plain transformers. These download about 1.5 GB the first time."""

import functools

import pytest
import torch
from checks import assert_greedy_like, logprobs_of, one, oracle_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from framework import InferRequest, load_engine

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPTS = [
    InferRequest(prompt="A lighthouse keeper wrote"),
    InferRequest(prompt="def fibonacci(n):\n    "),
    InferRequest(prompt="Die Hauptstadt von Österreich ist"),
    InferRequest(prompt="The tide came in, and the tide went out. " * 30),
    "Name a river.",
    "List three metals:",
    "What is 17 times 23? Show your work.",
    "Write a haiku with this in it: 🌧️",
]
GREEDY = {"temperature": 0, "max_tokens": 24, "logprobs": True}


@pytest.fixture(scope="module", params=[SMALL, LARGER, "openai-community/gpt2"])
def name(request):
    return request.param


class Oracle:
    """A model that reads each text once, since engines mostly write the same ones and a pass takes seconds."""

    def __init__(self, name, dtype):
        self.model = model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.read = functools.cache(lambda ids: model(torch.tensor([ids]), use_cache=False))

    def __call__(self, ids):
        return self.read(tuple(ids[0].tolist()))


@pytest.fixture(scope="module")
def oracle(name):
    return Oracle(name, torch.float32)


def test_float32_equals_transformers(name, oracle):
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPTS[0].prompt, return_tensors="pt").input_ids
    generated = oracle.model.generate(prompt, do_sample=False, max_new_tokens=24)
    # To the transformers backend, the larger model differs from the small one only in size.
    for backend in ["native"] if name == LARGER else ["native", "transformers"]:
        with load_engine(name, backend, dtype="float32", max_num_batched_tokens=512) as engine:
            responses = engine.infer(PROMPTS, GREEDY)
        for response in responses:
            assert_greedy_like(oracle, response)
            assert response.text == tokenizer.decode(response.choices[0].token_ids, skip_special_tokens=True)
        assert responses[0].prompt_token_ids + responses[0].choices[0].token_ids == generated[0].tolist()


def test_the_fast_paths_are_no_less_accurate_than_transformers_in_bf16(name, oracle):
    narrow = Oracle(name, torch.bfloat16)
    for dtype in ("auto", "bfloat16"):  # auto is one or the other of float32 and bfloat16, by the processor
        with load_engine(name, "native", dtype=dtype) as engine:
            responses = engine.infer(PROMPTS[4:], {"seed": 0, "max_tokens": 24, "logprobs": True})
        exact = torch.cat([oracle_logprobs(oracle, response) for response in responses])
        ours = (torch.cat([logprobs_of(response) for response in responses]) - exact).abs().mean()
        theirs = (torch.cat([oracle_logprobs(narrow, response) for response in responses]) - exact).abs().mean()
        print(f"{name} {dtype}: mean logprob error {ours:.1e}; transformers in bf16 {theirs:.1e}")
        assert ours <= theirs


def test_candidates_inside_a_character_keep_their_bytes():
    with load_engine(SMALL) as engine:
        response = one(engine, InferRequest(prompt_token_ids=[2231, 15107]), max_tokens=1, top_logprobs=10)
    candidates = response.choices[0].logprobs.content[0].top_logprobs
    assert len({bytes(candidate.bytes) for candidate in candidates}) == 10
    assert 0x80 <= candidates[0].bytes[0] < 0xC0  # a continuation byte


def test_pythia_equals_transformers():
    """Its activations are so large that transformers' own float32 is 2e-4 off, so the oracle is float64."""
    name = "EleutherAI/pythia-160m"
    with load_engine(name, "native", dtype="float32") as engine:
        responses = engine.infer(PROMPTS[:2], GREEDY | {"max_tokens": 16})
    oracle = Oracle(name, torch.float64)
    for response in responses:
        assert_greedy_like(oracle, response)
