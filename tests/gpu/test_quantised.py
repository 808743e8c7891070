"""Packed weights give the bits of the float weights that they stand for, and so the same bits in any batch."""

import copy
import dataclasses
import functools
import itertools

import pytest
import runners
import tiny
import torch
from runners import assert_like, driver

from benchmarks.gpu.quantised import compare
from benchmarks.gpu.quantised_forms import FORMS, random_weight
from framework_native.kernels.cuda import restoring, tuning
from framework_native.kernels.cuda.grouped import Groups
from framework_native.kernels.cuda.matmul_choice import Matmuls, MatmulShape
from framework_native.kernels.cuda.packed import Format
from framework_native.kernels.cuda.weights import CudaKernels
from framework_native.kernels.weights import Weight
from framework_native.models.entry import Entry
from framework_native.models.weights import Weights

MATMULS = Matmuls(may_use_cublas=False)


def noise(gpu, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(gpu.device, dtype)


def widened(parts):
    return [Weight.of(part.values()) for part in parts]


def part(form, outputs, inputs, seed):
    if form == "float":
        return Weight.of(random_weight("nf4", outputs, inputs, seed).values())
    return random_weight(form, outputs, inputs, seed)


@pytest.mark.parametrize(
    ("form", "dtype"), list(zip(FORMS, itertools.cycle([torch.bfloat16, torch.float16, torch.float32])))
)
def test_every_form_is_restored_exactly(gpu, form, dtype):
    inputs = 512 if FORMS[form].get("two_levels") else 203
    weight, kernels = random_weight(form, 70, inputs), CudaKernels(gpu.device, dtype)
    bias, rows = noise(gpu, 70), noise(gpu, 3, inputs, dtype=dtype)
    ids = torch.tensor([69, 0, 33], dtype=torch.int32)
    table = CudaKernels(gpu.device, torch.float32).matrix([weight]).weight
    assert torch.equal(restoring.look_up(table, ids.to(gpu.device)).cpu(), weight.values()[ids])

    order = torch.arange(inputs) if weight.order is None else weight.order  # in which the sum is taken
    plain = kernels.matrix([Weight.of(weight.values()[:, order])], bias)
    expected = MATMULS.linear(rows[:, order].contiguous(), plain, in_float32=True)
    assert torch.equal(MATMULS.linear(rows, kernels.matrix([weight], bias), in_float32=True), expected)


def test_every_fp8_number_is_restored(gpu):
    weight = random_weight("fp8 blocks", 1, 256)
    weight.codes[0] = torch.arange(256)
    table = CudaKernels(gpu.device, torch.float32).matrix([weight]).weight
    found = restoring.look_up(table, torch.zeros(1, dtype=torch.int32, device=gpu.device))
    torch.testing.assert_close(found.cpu(), weight.values(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("form", "file_bits"),
    [("fp8 blocks", 8), ("gptq", 4.156), ("mxfp4", 4.25), ("nf4", 4.127), ("q5_0", 5.5), ("q4_k", 4.5), ("q6_k", 6.5)],
)
def test_weights_take_little_more_than_in_their_files(gpu, form, file_bits):
    packed = CudaKernels(gpu.device, torch.bfloat16).matrix([random_weight(form, 8, 1024)]).weight
    assert 8 * sum(each.untyped_storage().nbytes() for each in packed.arrays.values()) < 1.1 * file_bits * 8 * 1024


@pytest.mark.parametrize(
    ("forms", "activation", "launches"),
    [(["q4_k", "q4_k", "q6_k"], None, 2), (["q5_0", "q5_0"], "silu", 1), (["float", "nf4"], "silu", 2)],
)
def test_parts_may_differ_in_format(gpu, cuda, forms, activation, launches):
    parts, kernels = [part(form, 20, 256, seed) for seed, form in enumerate(forms)], CudaKernels(gpu.device, torch.half)
    rows, rest = noise(gpu, 2, 256, dtype=torch.half), (noise(gpu, 20 * len(forms)), activation is not None)
    found = MATMULS.linear(rows, kernels.matrix(parts, *rest), activation)
    assert not cuda or cuda.counts["_matmul"] == launches
    assert torch.equal(found, MATMULS.linear(rows, kernels.matrix(widened(parts), *rest), activation))


@pytest.mark.parametrize(
    "experts",
    [
        [("mxfp4", "mxfp4")] * 3,
        [("gptq", "gptq")] * 3,  # each with an order of its own
        [("q5_0", "q5_0"), ("float", "float"), ("nf4", "nf4")],
        [("gptq", "gptq"), ("gptq", "awq"), ("float", "float")],
    ],
)
def test_each_expert_of_a_stack_gives_its_own_matrixs_bits(gpu, experts):
    kernels, rows = CudaKernels(gpu.device, torch.bfloat16), noise(gpu, 3, 160)
    owners = torch.tensor([2, 0, 1, 2, -1, 1], dtype=torch.int32, device=gpu.device)

    def halved(form, seed):
        if form == "float":
            return [part(form, 12, 160, seed + half) for half in range(2)]
        return [random_weight(form, 24, 160, seed).rows(half) for half in (slice(12), slice(12, 24))]

    matrices = [
        kernels.matrix([halved(gate, seed)[0], halved(up, seed)[1]], noise(gpu, 24) * seed, gated=True)
        for seed, (gate, up) in enumerate(experts)
    ]
    expected = [MATMULS.linear(rows, matrix, "clamped_swiglu") for matrix in matrices]
    stack, groups = kernels.stack(matrices), Groups.of(owners, 3)
    found = MATMULS.grouped(rows, stack, groups, rows.new_empty(6, 12), "clamped_swiglu")
    for visit, owner in enumerate(owners.tolist()):
        assert owner < 0 or torch.equal(found[visit], expected[owner][visit // 2])


@pytest.mark.parametrize(("form", "weight"), [("q5_k", (16, 256)), ("gptq", (2, 16, 300)), ("fp8 blocks", (16, 200))])
def test_every_candidate_tile_gives_the_plain_bits_on_operands_that_cancel(gpu, cuda, monkeypatch, form, weight):
    monkeypatch.setattr(tuning, "_CHECKED_ROWS", 4)
    shape = MatmulShape(weight, format=Format.of(random_weight(form, *weight[-2:])))
    assert not Matmuls(may_use_cublas=True).cublas_serves(shape)
    with gpu.active():
        operands = tuning.revealing_operands(shape, torch.float16, gpu.device)
        tiles = tuning.candidate_tiles(shape, torch.float16, gpu.shared_bytes)
        plain, *others = (tuning.launch(tile, shape, operands) for tile in tiles)
    assert operands.matrix.format == shape.format
    assert plain.isfinite().all() and plain[::2].any() and plain[::2].abs().max() < 1
    differing = [str(tile) for tile, other in zip(tiles[1:], others, strict=True) if not torch.equal(other, plain)]
    if differing and not cuda:
        pytest.xfail(f"this GPU rounds these tiles differently, so tuning drops them: {differing}")
    assert differing == []


def test_the_check_for_a_real_gpu_tunes_and_tells_right_from_wrong(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "_CHECKED_ROWS", 2)
    monkeypatch.setattr(tuning.tuning_cache, "path_for", lambda *_: tmp_path / "choices")
    for tiles in ("TILES", "PACKED_TILES"):
        monkeypatch.setattr(tuning, tiles, getattr(tuning, tiles)[2:3])
    with gpu.active():
        assert compare(gpu, "gptq", (16, 256), (1, 2))
        monkeypatch.setattr(Weight, "values", lambda weight: 1.05 * weight.data)
        assert not compare(gpu, "gptq", (16, 256), (1, 2))


@pytest.fixture
def quantised(tmp_path, monkeypatch):
    """A model with a tied head and experts, whose matrices `driver` gets in several formats."""
    model = tiny.distinctive_model("qwen3_moe", num_hidden_layers=1, num_experts=3, tie_word_embeddings=True)
    forms = {"embed_tokens": "q5_0", "q_proj": "gptq", "k_proj": "fp8 blocks", "v_proj": "fp8 blocks", "o_proj": "nf4"}
    forms |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mxfp4")
    folder, open_model, entries = tiny.save(tmp_path / "model", model), runners.open_model, []
    for seed, entry in enumerate(open_model(folder, runners.NativeOptions()).weights.unread.values()):
        if form := forms.get(entry.key.split(".")[-2]):
            reader = functools.partial(copy.copy, random_weight(form, *entry.shape, seed))
            entry = Entry(reader, entry.key, torch.float32, entry.shape, stored_bits=FORMS[form]["bits"])
        entries.append(entry)

    def open_quantised(*arguments):
        source = open_model(*arguments)
        return dataclasses.replace(source, weights=Weights("quantised", entries, source.architecture))

    monkeypatch.setattr(runners, "open_model", open_quantised)
    values = {entry.key: entry.read() for entry in entries}
    return folder, type(model).from_pretrained(None, config=model.config, state_dict=values)


def test_a_model_with_an_adapter_through_graphs_and_sleep(tmp_path, cuda, quantised):
    folder, model = quantised
    adapted = tiny.random_adapter(tmp_path / "adapter", model, target_modules=["q_proj", "v_proj", "o_proj"])
    with driver(folder, dtype="float32", batch_invariant=True, max_num_seqs=2) as native:
        native.runner.sleep()
        texts = [tiny.random_ids(5), {"ids": tiny.random_ids(3), "adapter": native.load_adapter(tmp_path / "adapter")}]
        native.runner.wake()
        together = native.run(*texts)
        assert not cuda or (cuda.counts["replays"] and cuda.counts["_look_up"])
        assert native.run(texts[0]) == together[:1]
    for oracle, tokens, text in zip((model, adapted), together, texts, strict=True):
        assert_like(oracle, tokens, text)


def test_two_ranks_give_the_bits_of_one(cuda, quantised):
    if not cuda and torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    results = []
    for ranks in (1, 2):
        with driver(quantised[0], tensor_parallel_size=ranks, batch_invariant=True, enforce_eager=True) as native:
            assert native.loaded.dtype == torch.bfloat16
            results.append(native.run([5, tiny.VOCAB - 1, 7]))
    assert results[0] == results[1]
