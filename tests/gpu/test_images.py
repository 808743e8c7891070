"""M-RoPE, DeepStack and bidirectional images on the GPU kernels."""

import pytest
import torch
from checks import logprobs_of
from seeing import asking, drawn, oracle_inputs
from vision_families import save_family

from framework import InferRequest, load_engine
from framework_native.vision.tower import Tower

QUESTIONS = [asking("A"), asking(drawn("red", (24, 16)), "?")]


@pytest.mark.parametrize(
    ("name", "kernels", "dtype", "tolerance"),
    [("qwen3_vl", "triton", "float32", 1e-3), ("gemma3", "xformers", "float16", 0.01)],
)
def test_images_beside_text_equal_transformers(tmp_path, cuda, monkeypatch, name, kernels, dtype, tolerance):
    if cuda:  # torch cannot move a module to the simulated GPU
        monkeypatch.setattr("framework_native.engine.Tower", lambda *given: Tower(*given[:3], "cpu", *given[4:]))
    model, processor = save_family(tmp_path, name)
    options = {"dtype": dtype, "kernels": kernels, "max_num_seqs": 2, "max_num_batched_tokens": 14}
    with load_engine(tmp_path, "native", device="cuda", num_blocks=8, block_size=16, **options) as engine:
        requests = [InferRequest(messages, images=images) for messages, images in QUESTIONS]
        responses = engine.infer(requests, {"temperature": 0, "max_tokens": 2, "logprobs": True})
    for question, response in zip(QUESTIONS, responses, strict=True):
        with torch.no_grad():
            settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
            logits = torch.cat(model.generate(**oracle_inputs(processor, *question), **settings).logits)
        torch.testing.assert_close(logprobs_of(response), logits.log_softmax(-1).amax(-1), atol=tolerance, rtol=0)
