"""Tuning keeps the fastest matmul kernel that has the plain one's bits, and remembers it on disk."""

import pytest
import tiny
import torch
from checks import bits, ids, one

from framework import load_engine
from framework_native.kernels.cuda import loading, matmul_choice, tuning, tuning_cache
from framework_native.kernels.cuda.gpu import Gpu
from framework_native.kernels.cuda.matmul import PLAIN_TILE, Tile
from framework_native.kernels.cuda.matmul_choice import Matmuls, MatmulShape
from framework_native.kernels.cuda.weights import Matrix

# With as many rows as the plain tile, the first two take the same tensor-core instructions on a real GPU.
NARROW, LARGE, SPLIT_K = Tile(64, 32, 256, 4, 3), Tile(128, 64, 128, 8, 3), Tile(32, 32, 128, 4, 3)
SHAPE = MatmulShape((32, 128))


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """What was timed. The kernel that splits its sums is the fastest, then cuBLAS, then the best-suited tile."""
    calls, matmul, path_for = [], matmul_choice.matmul, tuning_cache.path_for

    def splitting_sums(rows, matrix, result, tile, activation, compile_only):
        if tile != SPLIT_K:
            return matmul(rows, matrix, result, tile, activation, compile_only)
        halves = zip(rows.float().chunk(2, 1), matrix.weight.float().chunk(2, 1), strict=True)
        return result.copy_(sum(left @ right.T for left, right in halves))

    def milliseconds(gpu, work):
        kernel, _, operands = work.args
        calls.append(kernel)
        return {SPLIT_K: 0, "cublas": 1, NARROW if len(operands.rows) < 16 else LARGE: 2}.get(kernel, 3)

    monkeypatch.setattr(matmul_choice, "matmul", splitting_sums)
    monkeypatch.setattr(Gpu, "milliseconds", milliseconds)
    monkeypatch.setattr(tuning, "TILES", (NARROW, LARGE, SPLIT_K))
    monkeypatch.setattr(tuning, "TOKEN_COUNTS", (1, 64))
    monkeypatch.setattr(tuning, "_CHECKED_ROWS", 4)
    monkeypatch.setattr(tuning_cache, "path_for", lambda *key: tmp_path / "choices" / path_for(*key).name)
    return calls


def tuned(gpu, may_use_cublas=False, dtype=torch.bfloat16):
    matmuls, weight = Matmuls(may_use_cublas), torch.ones(SHAPE.weight, dtype=dtype, device=gpu.device)
    with gpu.active():
        tuning.tune(gpu, matmuls, lambda: matmuls.linear(weight[:1], Matrix(weight, None, False)), 48)
    return matmuls.choices.get(SHAPE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_fast_kernel_that_rounds_differently_is_rejected_but_cublas_may_win(gpu, timed, dtype):
    assert tuned(gpu, dtype=dtype) == [(1, NARROW), (48, LARGE)]
    assert set(timed) == {PLAIN_TILE, NARROW, LARGE}
    assert tuned(gpu, may_use_cublas=True, dtype=dtype) == [(1, "cublas"), (48, "cublas")]


def test_a_choice_is_kept_for_its_gpu_and_versions(gpu, timed, monkeypatch):
    first = tuned(gpu)
    timed.clear()
    assert tuned(gpu) == first and not timed
    for owner, name in ((gpu, "name"), (tuning_cache.triton, "__version__")):
        monkeypatch.setattr(owner, name, "another")
        timed.clear()
        assert tuned(gpu) == first and timed


def test_a_damaged_or_unwritable_cache_costs_only_time(gpu, timed, tmp_path):
    first = tuned(gpu)
    (file,) = (tmp_path / "choices").iterdir()
    sound = file.read_bytes()
    for damaged in (b"", b"\xff\x00", sound[:-5], f"{SPLIT_K}\n{LARGE}\n".encode(), b"cublas\ncublas\n"):
        file.write_bytes(damaged)
        assert tuned(gpu) == first and file.read_bytes() == sound
    file.unlink()
    file.parent.rmdir()
    file.parent.touch()
    assert tuned(gpu) == first


def test_a_shape_that_there_is_no_memory_to_time_stays_untuned(gpu, timed, monkeypatch):
    def fail(gpu, work):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(Gpu, "milliseconds", fail)
    assert tuned(gpu) is None


@pytest.mark.parametrize(
    "shape", [MatmulShape((48, 320), True, True, "silu"), MatmulShape((3, 24, 100), copies=2, scaled=True)], ids=str
)
def test_every_candidate_gives_the_plain_bits_on_revealing_operands(gpu, cuda, monkeypatch, shape):
    monkeypatch.setattr(tuning, "_CHECKED_ROWS", 18)
    with gpu.active():
        operands = tuning.revealing_operands(shape, torch.float16, gpu.device)
        tiles = tuning.candidate_tiles(shape, torch.float16, gpu.shared_bytes)
        plain, *others = (tuning.launch(tile, shape, operands) for tile in tiles)
        assert plain.isfinite().all() and plain.count_nonzero() > 0.8 * plain.numel()
        differing = [str(tile) for tile, other in zip(tiles[1:], others, strict=True) if not torch.equal(other, plain)]
    if differing and not cuda:
        pytest.xfail(f"this GPU rounds these tiles differently, so tuning drops them: {differing}")
    assert differing == []


def test_an_engine_tunes_every_shape_shows_its_choices_and_keeps_its_bits(tmp_path, timed, monkeypatch):
    model = tiny.distinctive_model("qwen3_moe", num_hidden_layers=1).bfloat16()
    folder, results = tiny.save(tmp_path / "model", model), []
    options = {"batch_invariant": True, "num_blocks": 2, "max_num_batched_tokens": 32, "enforce_eager": True}
    monkeypatch.setattr(tuning, "TILES", (NARROW, LARGE))
    for _ in range(2):
        with load_engine(folder, "native", **options) as engine:
            results.append(bits(one(engine, ids([5, 6, 7]), max_tokens=2, seed=1, top_logprobs=3)))
            shown = engine.info.model_dump(mode="json")["matmuls"]
        monkeypatch.setattr(loading, "tune", tuning.tune)
    assert results[0] == results[1]
    assert len(shown) == 6 and any("gated silu" in shape for shape in shown)  # QKV, out, router, two of experts, head
    assert all(choices["1 rows"] == str(NARROW) for shape, choices in shown.items() if shape.count("x") == 1)
