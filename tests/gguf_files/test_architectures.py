"""Each architecture as llama.cpp's converter writes it, beside the original in transformers."""

import converted
import pytest
import tiny
import torch
from adapter_kinds import IDS, expected, scores
from converted import CHECKSUMS, LOGPROBS, checksums, extract, quantising, rewrite
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from framework import UnsupportedError, load_engine
from framework.backend import LocalOptions, open_checkpoint
from framework.pipeline.loading.gguf.families import FAMILIES
from framework.pipeline.loading.pretrained import load_pretrained


def logprobs(path, backend="native"):
    with load_engine(path, backend, dtype="float32") as engine:
        return converted.logprobs(engine)


@pytest.mark.parametrize("name", LOGPROBS)
def test_a_converted_model_answers_as_its_original(name, backend, tmp_path):
    torch.testing.assert_close(logprobs(extract(name, tmp_path), backend), LOGPROBS[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", LOGPROBS)
def test_matrices_have_their_originals_order_as_adapters_need(name, tmp_path):
    """The answers do not show an order that cancels out, as that of queries and keys does without RoPE."""
    tensors = open_checkpoint(extract(name, tmp_path), LocalOptions()).gguf.tensors
    own = checksums({key: each.values() for key, each in tensors.items() if key in CHECKSUMS[name]})
    assert len(own) > 6
    assert own == pytest.approx({key: CHECKSUMS[name][key] for key in own}, abs=1e-3)


@pytest.mark.parametrize("decoder", ["model.", "model.language_model.", "language_model.model."])
def test_an_adapter_of_the_original_acts_on_packed_weights(decoder, tmp_path):
    file = rewrite(extract("llama", tmp_path), tmp_path / "packed.gguf", change=quantising("Q8_0"))
    model = load_pretrained(open_checkpoint(file, LocalOptions()), AutoModelForCausalLM, dtype=torch.float32)
    oracle, path = tiny.random_adapter(tmp_path / "a", model), tmp_path / "a" / "adapter_model.safetensors"
    tensors = {key.replace("model.layers", f"{decoder}layers"): each.clone() for key, each in load_file(path).items()}
    down, up = (f"base_model.model.model.vision_tower.q_proj.lora_{half}.weight" for half in "AB")
    tensors |= {down: torch.ones(4, 8), up: torch.zeros(8, 4)}
    with load_engine(file, "native", dtype="float32") as engine:
        save_file(tensors, path)
        engine.load_adapter("a", path.parent)
        assert scores(engine, (IDS, "a")) == [expected(oracle)] != [expected(model)]
        save_file(tensors | {up: torch.ones(8, 4)}, path)
        with pytest.raises(UnsupportedError, match="vision_tower"):
            engine.load_adapter("b", path.parent)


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
