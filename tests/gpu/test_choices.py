"""Which device and kernels an engine takes, and that it says so."""

import sys

import pytest
import torch
from checks import ids, one

from framework import InvalidRequestError, UnsupportedError, load_engine
from framework_native import placement

QUICK = {"num_blocks": 4, "enforce_eager": True}
MODULE = "framework_native.kernels.cuda.xformers_attention"


def info(folder, **options):
    with load_engine(folder, "native", **QUICK | options) as engine:
        return engine.info


def test_the_first_load_says_that_no_real_gpu_has_run_it(qwen, caplog):
    placement._say_untried.cache_clear()
    for _ in range(2):
        info(qwen)
    assert caplog.text.count("have not yet run on a real GPU") == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"dtype": "float32"}, "needs dtype=bfloat16 or float16"), ({"block_size": 24}, "a multiple of 16")],
)
def test_where_xformers_cannot_serve_auto_warns_and_asking_for_it_is_refused(qwen, caplog, options, reason):
    assert info(qwen, **options).kernels == "triton"
    assert reason in caplog.text
    with pytest.raises(UnsupportedError, match=reason):
        info(qwen, kernels="xformers", **options)


def test_odd_heads_and_batch_invariance_cannot_have_xformers(folder, qwen):
    with pytest.raises(UnsupportedError, match="heads of size 12"):
        info(folder, kernels="xformers", dtype="float16")
    with pytest.raises(UnsupportedError, match="vary with the batch"):
        info(qwen, kernels="xformers", batch_invariant=True)


def test_a_missing_xformers_is_named(qwen, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, MODULE, None)
    assert info(qwen).kernels == "triton"
    assert "xformers does not work (ModuleNotFoundError" in caplog.text


def test_on_a_triton_without_block_pointers_our_kernel_answers_and_the_mend_is_named(qwen, monkeypatch, caplog):
    from xformers.ops.fmha._triton import splitk_kernels

    from framework_native.kernels.cuda import xformers_attention

    def as_on_triton_3_9(groups):
        raise AttributeError("module 'triton.language' has no attribute 'make_block_ptr'")

    xformers_attention._split_k.cache_clear()
    monkeypatch.setattr(splitk_kernels, "_get_splitk_kernel", as_on_triton_3_9)
    with load_engine(qwen, "native", **QUICK) as engine:
        assert engine.info.kernels == "triton"
        assert one(engine, ids([5]), max_tokens=1).usage.completion_tokens == 1
    assert "make_block_ptr" in caplog.text and "pip install '.[gpu]'" in caplog.text


def test_an_xformers_that_answers_wrongly_is_not_used(qwen, monkeypatch, caplog):
    from xformers.ops import fmha

    monkeypatch.setattr(fmha, "memory_efficient_attention_forward", lambda query, *_, **__: torch.zeros_like(query))
    assert info(qwen).kernels == "triton"
    assert "another result" in caplog.text


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"threads": 1}, {"kernels": "reference"}])
def test_an_option_for_the_cpu_keeps_the_model_there(qwen, options):
    assert info(qwen, **options).device == "cpu"
    with pytest.raises(InvalidRequestError, match="is for the CPU, and kernels=triton is for a GPU"):
        info(qwen, device="cpu", kernels="triton")


def test_without_triton_auto_takes_the_cpu_and_says_why(qwen, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert info(qwen).device == "cpu"
    assert "runs on the CPU: its GPU kernels need Triton" in caplog.text


def test_gpus_that_are_too_old_or_too_few(qwen, simulated, caplog):
    assert info(qwen, device="cuda:2", kernels="triton").device == "cuda:2"
    with pytest.raises(InvalidRequestError, match="cuda:2 to cuda:3, and torch sees 3"):
        info(qwen, device="cuda:2", tensor_parallel_size=2)
    simulated.capability = (7, 5)
    assert info(qwen).device == "cpu"
    assert "runs on the CPU: its GPU kernels need compute capability 8.0, and cuda:0 has 7.5" in caplog.text
    with pytest.raises(UnsupportedError, match="compute capability"):
        info(qwen, device="cuda")
