"""How much of the GPU an engine takes, what happens when there is none left, and that it comes back."""

import gc

import pytest
import tiny
import torch
from checks import ids, is_idle, one, token_ids

from framework import EngineError, LoadError, load_engine
from framework_native.kernels.cuda import gpu as gpu_module
from framework_native.kernels.cuda import loading
from framework_native.kernels.cuda.gpu import Gpu

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "block_size": 16, "enforce_eager": True}
GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
BLOCK_BYTES = 2 * 16 * 2 * 2 * 16 * 2


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    model = tiny.random_model(head_dim=16, max_position_embeddings=1 << 16).bfloat16()
    return tiny.save(tmp_path_factory.mktemp("long"), model)


def test_the_pool_takes_what_a_trial_step_leaves_of_the_share(long_context, simulated, monkeypatch):
    monkeypatch.setattr(loading, "_RESERVE_BYTES", 1 << 20)
    simulated.total, simulated.taken_by_others = 40 << 20, 10 << 20
    for share, budget in ((0.5, 20 << 20), (None, 27 << 20)):
        with load_engine(long_context, "native", gpu_memory_utilization=share, **SMALL) as engine:
            one(engine, ids([5] * 20), **GREEDY)
            assert budget - (3 << 19) < simulated.reserved <= budget - (1 << 19)
            assert engine.stats().total_blocks * BLOCK_BYTES > budget / 2


@pytest.mark.parametrize(
    ("total", "options", "message"),
    [
        (10**9, {"gpu_memory_utilization": 0.9}, r"gpu_memory_utilization=0.9 asks for 0.9 GB, and 0.5 GB is free"),
        (10**5, {}, "the weights need"),
        (10**9, {"num_blocks": 10**6}, "the weights and 1000000 KV blocks need 4.1 GB, and the engine may use 0.5"),
        (10**7, {}, "lower num_blocks or max_num_batched_tokens"),  # attention's buffer does not fit
    ],
)
def test_a_load_that_does_not_fit_says_why_and_keeps_nothing(long_context, simulated, total, options, message):
    simulated.total, simulated.taken_by_others = total, total // 2
    with pytest.raises(LoadError, match=f"not enough memory on cuda:0 .*{message}") as _kept_like_a_notebook_would:
        load_engine(long_context, "native", **SMALL | options)
    assert simulated.reserved == 0


def test_a_step_that_runs_out_of_memory_fails_its_requests_and_the_engine_lives(qwen, cuda):
    request = ids(tiny.random_ids(40))
    with load_engine(qwen, "native", num_blocks=8, **SMALL) as engine:
        expected = token_ids(one(engine, request, **GREEDY))
        engine.flush_cache()
        if cuda:
            cuda.taken_by_others = cuda.total - cuda.allocated - 12_000  # enough to get part of the way
        else:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
            hoard = []
            with pytest.raises(torch.OutOfMemoryError), engine._loop._stepper.runner._gpu.active():
                while True:  # what is left of the blocks that torch already holds
                    hoard.append(torch.empty(4096, dtype=torch.uint8, device="cuda"))
        try:
            with pytest.raises(EngineError, match=r"GPU ran out of memory.*lower gpu_memory_utilization"):
                engine.submit(request, GREEDY).result(60)
        finally:
            if cuda:
                cuda.taken_by_others = 0
            else:
                torch.cuda.set_per_process_memory_fraction(1.0)
        assert is_idle(engine) and engine.stats().cached_blocks == 0
        assert token_ids(one(engine, request, **GREEDY)) == expected


def test_live_engines_never_capture_on_one_stream(gpu):
    taken = {gpu._stream.cuda_stream, gpu._capture_stream.cuda_stream}
    assert not taken & {Gpu(0)._capture_stream.cuda_stream for _ in range(70)}


def test_an_engine_that_is_collected_during_a_capture_does_not_hang_it(qwen, simulated, gpu, monkeypatch):
    monkeypatch.setattr(gpu_module, "_CAPTURE_WAIT_SECONDS", 0.01)
    engines = [None, load_engine(qwen, "native", kernels="triton", num_blocks=1, **SMALL)]
    monkeypatch.setattr(Gpu, "wait", lambda self: None)  # the simulation forbids it in every thread
    gpu.capture(lambda: bool(engines.pop(0)))
    assert simulated.allocated == 0


def test_close_returns_the_memory_with_requests_running(qwen, cuda):
    def held():
        return cuda.reserved if cuda else torch.cuda.memory_reserved()

    gc.collect()
    gc.disable()  # nothing may wait for a collection
    try:
        before = held()
        blocks, slack = (64, 0) if cuda else (1 << 18, 128 << 20)  # torch keeps cuBLAS's workspaces
        engine = load_engine(qwen, "native", num_blocks=blocks, **SMALL | {"enforce_eager": False, "max_num_seqs": 1})
        stream = iter(engine.submit(ids([5]), GREEDY | {"max_tokens": 400}))
        next(stream)
        assert held() > before + blocks * BLOCK_BYTES - slack
        engine.close()
        assert held() <= before + slack
    finally:
        gc.enable()
