"""M-RoPE, DeepStack and bidirectional images on the GPU kernels."""

import pytest
from seeing import asking, assert_like_transformers, drawn, oracle_inputs
from vision_families import save_family

from framework import InferRequest, load_engine
from framework_native.vision.tower import Tower

QUESTIONS = [asking("A"), asking(drawn("red", (24, 16)), "?")]


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_images_beside_text_equal_transformers(tmp_path, name, cuda, monkeypatch):
    if cuda:  # torch cannot move a module to the simulated GPU
        monkeypatch.setattr("framework_native.engine.Tower", lambda *arguments: Tower(*arguments[:-1], "cpu"))
    model, processor = save_family(tmp_path, name)
    options = {"dtype": "float32", "kernels": "triton", "max_num_seqs": 2, "max_num_batched_tokens": 14}
    with load_engine(tmp_path, "native", device="cuda", num_blocks=8, block_size=16, **options) as engine:
        requests = [InferRequest(messages, images=images) for messages, images in QUESTIONS]
        responses = engine.infer(requests, {"temperature": 0, "max_tokens": 2, "logprobs": True})
    for question, response in zip(QUESTIONS, responses, strict=True):
        assert_like_transformers(model, oracle_inputs(processor, *question), response)
