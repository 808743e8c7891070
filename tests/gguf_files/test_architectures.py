"""Each architecture as llama.cpp's converter writes it, beside the original in transformers."""

import converted
import pytest
import torch
from converted import LOGPROBS, extract, quantising, rewrite

from framework import load_engine
from framework.backend import LocalOptions, open_checkpoint
from framework.pipeline.loading.gguf.families import FAMILIES


def logprobs(path, backend="native"):
    with load_engine(path, backend, dtype="float32") as engine:
        return converted.logprobs(engine)


@pytest.mark.parametrize("name", LOGPROBS)
def test_a_converted_model_answers_as_its_original(name, backend, tmp_path):
    torch.testing.assert_close(logprobs(extract(name, tmp_path), backend), LOGPROBS[name], atol=1e-3, rtol=0)


def test_every_architecture_that_loads_has_been_compared(tmp_path):
    files = (open_checkpoint(extract(name, tmp_path), LocalOptions()) for name in LOGPROBS)
    assert {each._metadata["general.architecture"] for each in files} == set(FAMILIES)


@pytest.mark.parametrize(
    ("name", "type_name"),
    [
        ("llama fused", "Q8_0"),  # rows in another order
        ("llama with Llama 3's RoPE", "Q5_0"),  # tied
        ("gpt2", "Q4_1"),  # transposed
        ("gpt_oss", "MXFP4"),  # transposed experts
        ("qwen3_5_moe_text fused", "Q4_0"),  # columns in another order, and fused experts
        ("gemma4_text with shared KV", "Q5_1"),  # a second table
    ],
)
def test_packed_weights_answer_as_their_values_do(name, type_name, tmp_path):
    source = extract(name, tmp_path)
    packed = rewrite(source, tmp_path / "packed.gguf", change=quantising(type_name))
    expected = logprobs(rewrite(source, tmp_path / "widened.gguf", change=quantising(type_name, widened=True)))

    assert not torch.allclose(expected, LOGPROBS[name], atol=2e-3, rtol=0)
    with load_engine(packed, "native", dtype="float32") as engine:
        assert engine.info.quantization == type_name
        torch.testing.assert_close(converted.logprobs(engine), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs(packed, "transformers"), expected, atol=1e-3, rtol=0)
