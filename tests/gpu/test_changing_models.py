"""Rows given as vectors, hidden states, new weights, sleep and adapters, on the GPU kernels."""

import pytest
import tiny
import torch
from runners import assert_like, driver, eventful_life

from framework import InvalidRequestError
from framework.sampling import SamplingRules, sample
from framework_native.kernels.runner import StepError
from framework_native.scheduling.plan import Embedded

IDS = tiny.random_ids(6)
PICTURED = {"ids": IDS + [10**6] * 3, "embedded": [Embedded(6, tiny.random_vectors(3))]}
ONE_GRAPH = {"max_num_seqs": 1, "kernels": "triton"}


def test_vectors_and_hidden_states_equal_transformers():
    model, texts = tiny.random_model("gpt2", n_layer=1), [PICTURED, IDS[:2]]  # the second goes first in the batch
    with driver(model, max_num_seqs=2) as native:
        for tokens, text in zip(native.run(*texts), texts, strict=True):
            assert_like(model, tokens, text)


def test_graphs_see_new_weights_and_come_back_after_sleep(cuda):
    first = tiny.random_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True).bfloat16()
    second = tiny.nudged(first)
    with driver(second, **ONE_GRAPH) as native:
        expected = native.run(IDS)
    with driver(first, num_blocks=1000, **ONE_GRAPH) as native:
        with pytest.raises(InvalidRequestError, match="bfloat16 would round"):
            native.update(tiny.nudged(first).float())
        native.update(second)
        assert native.run(IDS) == expected
        awake = cuda and cuda.reserved
        native.runner.sleep()
        if cuda:
            assert awake - cuda.reserved >= native.loaded.cache.total_bytes
            cuda.taken_by_others = cuda.total - cuda.reserved - 1000
            with pytest.raises(StepError, match="still sleeps"):
                native.runner.wake()
            cuda.taken_by_others = 0
            cuda.counts.clear()
        native.runner.wake()
        assert native.run(IDS) == expected
        assert not cuda or cuda.counts["replays"] == 1


def test_adapters_share_a_graph_and_do_not_change_each_others_bits(tmp_path, cuda):
    model = tiny.random_model(num_hidden_layers=1)
    first = tiny.random_adapter(tmp_path / "a", model, target_modules=["v_proj", "down_proj"])
    second = tiny.random_adapter(tmp_path / "b", model, 1, r=18, target_modules=["q_proj", "v_proj", "up_proj"])
    tiny.random_adapter(tmp_path / "c", model, 2, r=20)
    with driver(model, batch_invariant=True, max_num_seqs=3) as native:
        native.runner.sleep()  # so that graphs are captured less often
        a = {"ids": tiny.random_ids(19), "adapter": native.load_adapter(tmp_path / "a")}
        native.runner.wake()
        alone = native.run(a)
        native.runner.unload_adapter(native.load_adapter(tmp_path / "c"))  # the tensors grow, and b gets its slot
        texts = [a, IDS[:2], {"ids": IDS, "adapter": native.load_adapter(tmp_path / "b")}]
        replays = cuda and cuda.counts["replays"]
        together = native.run(*texts)
        assert not cuda or cuda.counts["replays"] == replays + 1
    assert together[:1] == alone
    for oracle, tokens, text in zip((first, model, second), together, texts, strict=True):
        assert_like(oracle, tokens, text)


def test_ranks_that_split_sums_through_new_weights_an_adapter_and_sleep_with_experts(tmp_path, cuda):
    if not cuda and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    model = tiny.distinctive_model("qwen3_moe", num_hidden_layers=1, num_experts=3, attention_bias=True)
    options = {"tensor_parallel_size": 2, "max_num_seqs": 2, "kernels": "triton"}
    answers, oracles = eventful_life(tmp_path, model, ["k_proj", "o_proj"], **options)
    for tokens, (oracle, text) in zip(answers, oracles, strict=True):
        assert_like(oracle, tokens, text)


def test_a_sampling_mask_is_the_references(gpu):
    from framework_native.kernels.cuda import sampler

    logits = torch.randn(3, 301, generator=torch.Generator().manual_seed(0))
    rules = [
        SamplingRules(top_k=4, sampling_mask=True),
        SamplingRules(top_k=2),
        SamplingRules(top_p=0.5, sampling_mask=True),
    ]
    draws, masks = [each.draw(row, 0, []) for row, each in enumerate(rules)], []
    with gpu.active():
        on_gpu = logits.to(gpu.device)
        drawn = sampler.sample(gpu, lambda rows: on_gpu[rows], draws, None, masks)
        tokens, bits = gpu.download(drawn)(), gpu.download(torch.cat(masks))()
    assert sampler.with_masks(sampler.read_tokens(tokens), draws, bits) == sample(logits, draws)
