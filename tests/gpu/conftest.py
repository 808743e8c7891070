"""These tests run on a simulated GPU, or with FRAMEWORK_TEST_GPU=1 on a real one."""

import pytest
import tiny
import torch
from gpu_environment import HAS_KERNELS, REAL_GPU

collect_ignore_glob = [] if HAS_KERNELS else ["*.py"]  # Triton and xformers have wheels only for Linux on x86-64


@pytest.fixture(autouse=True)
def cuda(monkeypatch):
    """The simulated GPU, or None on a real one."""
    from framework_native.kernels.cuda import batch, loading

    monkeypatch.setattr(batch, "CONTEXT_BUCKETS", (64,))  # so that short texts outgrow a table
    if REAL_GPU:
        assert torch.cuda.is_available(), "FRAMEWORK_TEST_GPU=1, but torch sees no GPU"
        monkeypatch.setattr(loading, "tune", lambda *_: None)  # test_tuning.py turns it on
        yield None
        return
    import simulated_gpu

    with simulated_gpu.installed() as simulated:
        yield simulated


@pytest.fixture
def simulated(cuda):
    return cuda or pytest.skip("it needs the simulated GPU's counters")


@pytest.fixture
def gpu():
    from framework_native.kernels.cuda.gpu import Gpu

    return Gpu(0)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """Grouped queries, normed heads, biases, and a window in the second layer alone."""
    windowed = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    model = tiny.random_model("qwen3", head_dim=16, attention_bias=True, **windowed)
    return tiny.save(tmp_path_factory.mktemp("qwen3"), model.bfloat16())
