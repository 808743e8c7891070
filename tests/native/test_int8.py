"""quantization="int8": near the model, and as repeatable as the model."""

import pytest
import tiny
import torch
from checks import bits, ids, logprobs_of, one, oracle_logprobs
from runners import driver

from framework import InferRequest, InvalidRequestError, load_engine
from framework_native.kernels.choice import instruction_sets

PROMPT = tiny.random_ids(40)
REQUESTS = [ids(PROMPT[:length]) for length in (1, 7, 40)]
CONFIG = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": True}


def int8(model, **options):
    return load_engine(model, "native", quantization="int8", **options)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_it_is_near_the_model_and_says_what_it_is(folder, model, kernels):
    with int8(folder, kernels=kernels) as engine:
        assert engine.info.quantization == "int8"
        response = one(engine, ids(PROMPT), **CONFIG)
    assert 1e-4 < (logprobs_of(response) - oracle_logprobs(model, response)).abs().mean() < 0.1


def test_a_weight_takes_eight_and_a_half_bits(model):
    with driver(model, quantization="int8") as small, driver(model) as large:
        assert small.loaded.weight_bytes == pytest.approx(large.loaded.weight_bytes * 8.5 / 32, rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_no_schedule_or_instruction_set_changes_a_bit(tmp_path, family):
    model = tiny.distinctive_model(family) if family in tiny.DISTINCTIVE else tiny.random_model(family)
    folder = tiny.save(tmp_path, model)
    with int8(folder, threads=1, max_num_seqs=1, enable_prefix_caching=False) as engine:
        alone = list(map(bits, engine.infer(REQUESTS, CONFIG)))
    for kernels in instruction_sets():
        with int8(folder, kernels=kernels, threads=3, block_size=7, max_num_batched_tokens=17) as engine:
            assert list(map(bits, engine.infer(REQUESTS, CONFIG))) == alone


def test_two_ranks_give_the_bits_of_one(folder):
    with int8(folder) as whole, int8(folder, tensor_parallel_size=2) as split:
        assert list(map(bits, split.infer(REQUESTS, CONFIG))) == list(map(bits, whole.infer(REQUESTS, CONFIG)))


def test_an_adapter_is_added_unrounded(folder, model, tmp_path):
    adapted = tiny.random_adapter(tmp_path, model, 0)
    with int8(folder) as engine:
        engine.load_adapter("a", tmp_path)
        response = one(engine, InferRequest(prompt_token_ids=PROMPT, adapter="a"), **CONFIG)
    near, far = ((logprobs_of(response) - oracle_logprobs(each, response)).abs().mean() for each in (adapted, model))
    assert near < 0.1 and near < far / 3


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_update_equals_a_fresh_load(family, kernels):
    first, options = tiny.random_model(family), {"quantization": "int8", "kernels": kernels, "dtype": "bfloat16"}
    second = tiny.nudged(first)
    with driver(first.half(), **options) as native, driver(second, **options) as fresh:
        before = native.run(PROMPT)
        assert native.update(second.state_dict()) == 0
        assert before != native.run(PROMPT) == fresh.run(PROMPT)


@pytest.mark.parametrize("kernels", [*instruction_sets(), "reference"])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_rounding_hides_no_broken_weight(tmp_path, kernels, broken):
    model = tiny.random_model()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight[3, 5] = broken
    with int8(tiny.save(tmp_path, model), kernels=kernels) as engine:
        (result,) = engine.infer([ids(PROMPT)], CONFIG, return_exceptions=True)
    assert isinstance(result, Exception) and "NaN" in str(result)


def test_a_gpu_is_refused(folder):
    with pytest.raises(InvalidRequestError, match="quantization=int8 is for the CPU, and device=cuda is for a GPU"):
        int8(folder, device="cuda")
