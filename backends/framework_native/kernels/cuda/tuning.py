"""Times the candidate kernels for each of a model's matmuls, and keeps the fastest whose bits are the plain tile's.

So timing changes the speed and never an answer, except that cuBLAS competes, with its own bits, where it is allowed.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from framework.backend import available_cores
from framework_native.kernels.cuda import tuning_cache
from framework_native.kernels.cuda.gpu import Gpu, is_out_of_memory
from framework_native.kernels.cuda.grouped import Groups, grouped_matmul
from framework_native.kernels.cuda.matmul import Tile
from framework_native.kernels.cuda.matmul_choice import Choices, Kernel, Matmuls, MatmulShape, MatmulUse, run_dense
from framework_native.kernels.cuda.packed import Format, Packed
from framework_native.kernels.cuda.progress import progress
from framework_native.kernels.cuda.weights import Joined, Matrix
from framework_native.kernels.quantised import SUPERGROUP, Factors, QuantisedWeight

TILES = (
    # Few rows wait on memory: narrow tiles keep every multiprocessor reading, and deep loads keep many bytes in flight.
    Tile(16, 16, 512, 2, 5),
    Tile(16, 32, 512, 4, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 256, 4, 5),
    # Many rows wait on arithmetic: large tiles load less for each multiplication.
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 128, 8, 3),
    Tile(128, 256, 128, 8, 3),
)
# Restoring weights takes registers, so each thread gets fewer of them.
PACKED_TILES = (
    Tile(16, 16, 512, 2, 5),
    Tile(16, 32, 256, 4, 6),
    Tile(16, 64, 256, 4, 4),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 128, 128, 8, 4),
    Tile(128, 128, 128, 8, 3),
)
TOKEN_COUNTS = (1, 16, 64, 128, 256, 1024, 4096)  # at which the candidates are timed
_LARGEST_FLOAT32_TILE = 64 * 64  # without tensor cores, a larger one spills registers
_MOST_ROW_TILES = 32  # a candidate that needs more is not worth timing
_MOST_RESULT_BYTES = 384 << 20  # logits are never computed for thousands of rows at once
_CHECKED_ROWS = 144  # more than the tallest tile
_CHECKED_OUTPUTS = 256


class Operands(NamedTuple):
    rows: Tensor
    matrix: Matrix
    groups: Groups | None
    factors: Tensor | None


def tune(gpu: Gpu, matmuls: Matmuls, run_one_token: Callable[[], object], most_tokens: int) -> None:
    uses = matmuls.survey = {}
    run_one_token()
    matmuls.survey = None
    for shape, use in progress(list(uses.items()), "Tuning matmuls"):
        try:
            matmuls.choices[shape] = _Tuner(gpu, shape, use, matmuls.cublas_serves(shape)).choose(most_tokens)
        except RuntimeError as error:  # an untuned shape is only slower
            if not is_out_of_memory(error):
                raise


def candidate_tiles(shape: MatmulShape, dtype: torch.dtype, shared_bytes: int) -> list[Tile]:
    """The plain tile comes first."""
    fitting = [tile for tile in (PACKED_TILES if shape.format else TILES) if tile.shared_bytes <= shared_bytes]
    if dtype == torch.float32:
        fitting = [tile for tile in fitting if tile.rows * tile.outputs <= _LARGEST_FLOAT32_TILE]
    return [shape.plain_tile, *fitting]


def launch(kernel: Kernel, shape: MatmulShape, operands: Operands, compile_only: bool = False) -> Tensor:
    rows, matrix, groups, factors = operands
    if groups is None:
        return run_dense(kernel, shape, rows, matrix, compile_only)
    assert isinstance(kernel, Tile) and not isinstance(matrix.weight, Joined)
    result, activation = shape.new_result(rows), shape.activation or "none"
    return grouped_matmul(
        rows,
        matrix.weight,
        groups,
        result,
        kernel,
        activation,
        bias=matrix.bias,
        factors=factors,
        compile_only=compile_only,
    )


def revealing_operands(shape: MatmulShape, dtype: torch.dtype, device: torch.device) -> Operands:
    """Operands that take the same compiled kernels as the shape's own, and show any change in the order of a sum.

    Rounding a result to 16 bits would hide nearly every such change. So in every other row the second half of the
    sum cancels the first, and the result is nothing but its rounding errors.
    """
    generator = torch.Generator(device).manual_seed(0)

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype, device=device)

    *experts, outputs, inputs = shape.weight
    outputs, half = min(outputs, _CHECKED_OUTPUTS + outputs % 32), inputs // 2  # Triton compiles for its alignment
    rows = 32 * noise(triton.cdiv(_CHECKED_ROWS, shape.copies), inputs)
    rows[::2, half : 2 * half], rows[::2, 2 * half :] = -rows[::2, :half], 0
    rows[1::2] /= 1024 * inputs**0.5

    def repeating(values: Tensor) -> Tensor:
        values[..., half : 2 * half] = values[..., :half]
        return values

    weight: Tensor | Packed
    if shape.format is None:
        weight = repeating(32 * noise(*experts, outputs, inputs))
    else:
        codes = rows.new_empty(outputs, inputs, dtype=torch.uint8).random_(1 << shape.format.bits, generator=generator)
        weight = Packed.of(_evenly_scaled(repeating(codes), shape.format), dtype, device)
        weight = Packed.stack([weight] * experts[0]) if experts else weight
    matrix = Matrix(weight, noise(*experts, outputs) / 256 if shape.bias else None, shape.gated)
    return _operands(shape, rows, matrix, generator, used_experts=2)


def _evenly_scaled(codes: Tensor, kind: Format) -> QuantisedWeight:
    """Weights of up to about 100, in which equal codes stand for equal values."""
    (outputs, inputs), group_size = codes.shape, kind.group_size or codes.shape[1]
    groups = triton.cdiv(inputs, group_size)

    def factors(value: float, inner: torch.dtype, outer: torch.dtype | None = None) -> Factors:
        if outer is None:
            return Factors(codes.new_full((outputs, groups), value, dtype=inner))
        return Factors(factors(1, inner).inner, codes.new_full((outputs, inputs // SUPERGROUP), value, dtype=outer))

    if kind.levels == "e4m3":
        codes, largest = codes & 0xBF, 2.0  # which leaves out NaN
    else:
        largest = 1 << kind.bits if kind.levels == "integer" else max(map(abs, kind.levels))
    return QuantisedWeight(
        codes=codes,
        bits=kind.bits,
        levels=kind.levels,
        group_size=group_size,
        scales=factors(97.3 / largest, *kind.scales),
        zeros=codes.new_ones(outputs, groups, dtype=torch.int16) if kind.zero is None else kind.zero,
        minima=factors(41.7, *kind.minima) if kind.minima else None,
        order=torch.arange(inputs, device=codes.device) if kind.reordered else None,
    )


def _operands(
    shape: MatmulShape, rows: Tensor, matrix: Matrix, generator: torch.Generator, used_experts: int | None = None
) -> Operands:
    if not shape.is_grouped:
        return Operands(rows, matrix, None, None)
    experts, visits = shape.weight[0], len(rows) * shape.copies
    owners = rows.new_empty(visits, dtype=torch.int32).random_(
        min(experts, used_experts or experts), generator=generator
    )
    factors = rows.new_empty(visits, dtype=torch.float32).uniform_(generator=generator) if shape.scaled else None
    return Operands(rows, matrix, Groups.of(owners, experts), factors)


class _Tuner:
    def __init__(self, gpu: Gpu, shape: MatmulShape, use: MatmulUse, with_cublas: bool) -> None:
        self._gpu = gpu
        self._shape = shape
        self._use = use
        self._dtype = use.matrix.weight.dtype
        self._tiles = candidate_tiles(shape, self._dtype, gpu.shared_bytes)
        self._cublas: list[Kernel] = ["cublas"] if with_cublas else []

    def choose(self, most_tokens: int) -> Choices:
        row_bytes = self._shape.weight[-2] * (4 if self._shape.in_float32 else self._dtype.itemsize)
        most_tokens = max(1, min(most_tokens, _MOST_RESULT_BYTES // (row_bytes * self._use.rows_per_token)))
        counts = sorted({min(tokens, most_tokens) * self._use.rows_per_token for tokens in TOKEN_COUNTS})
        candidates = {str(kernel): kernel for kernel in (*self._tiles, *self._cublas)}
        path = tuning_cache.path_for(self._gpu, [str(self._dtype), repr(self._shape), counts, list(candidates)])

        # A stored choice proves its bits again, so that no file can change an answer.
        stored = [candidates[name] for name in tuning_cache.read(path) if name in candidates]
        tiles = [kernel for kernel in dict.fromkeys(stored) if isinstance(kernel, Tile)]
        if len(stored) == len(counts) and self._with_plain_bits(tiles) == tiles:
            return list(zip(counts, stored, strict=True))

        tiles = self._with_plain_bits(self._tiles)
        choices = [(count, self._fastest(tiles, count)) for count in counts]
        tuning_cache.write(path, [str(kernel) for _, kernel in choices])
        return choices

    def _with_plain_bits(self, tiles: Iterable[Tile]) -> list[Tile]:
        """NVIDIA does not promise that tiles of different shapes round alike, so each GPU is asked."""
        shape, plain = self._shape, self._shape.plain_tile
        operands = revealing_operands(shape, self._dtype, self._gpu.device)
        checked = shape._replace(weight=operands.matrix.weight.shape)
        with ThreadPoolExecutor(available_cores()) as threads, triton.AsyncCompileMode(threads):
            for tile in {plain, *tiles}:
                launch(tile, checked, operands, compile_only=True)
        expected = launch(plain, checked, operands).view(torch.uint8)

        def agrees(tile: Tile) -> bool:
            try:
                return tile == plain or torch.equal(launch(tile, checked, operands).view(torch.uint8), expected)
            except triton.OutOfResources:
                return False

        return list(filter(agrees, tiles))

    def _fastest(self, tiles: list[Tile], count: int) -> Kernel:
        shape, matrix, generator = self._shape, self._use.matrix, torch.Generator(self._gpu.device).manual_seed(0)
        size = count // shape.copies, shape.weight[-1]
        rows = torch.randn(size, generator=generator, dtype=self._dtype, device=self._gpu.device)
        operands = _operands(shape, rows, matrix, generator)
        height = count // shape.weight[0] if shape.is_grouped else count
        kernels = [*(tile for tile in tiles if height <= _MOST_ROW_TILES * tile.rows), *self._cublas]
        return min(
            kernels or tiles,
            key=lambda kernel: self._gpu.milliseconds(functools.partial(launch, kernel, shape, operands)),
        )
