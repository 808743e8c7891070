"""Rows given as vectors, hidden states, new weights and sleep, on the GPU kernels."""

import pytest
import tiny
from runners import assert_like, driver

from framework import InvalidRequestError
from framework_native.kernels.interface import StepError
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
            assert awake - cuda.reserved >= 1000 * native.loaded.block_bytes
            cuda.taken_by_others = cuda.total - cuda.reserved - 1000
            with pytest.raises(StepError, match="still sleeps"):
                native.runner.wake()
            cuda.taken_by_others = 0
            cuda.counts.clear()
        native.runner.wake()
        assert native.run(IDS) == expected
        assert not cuda or cuda.counts["replays"] == 1
