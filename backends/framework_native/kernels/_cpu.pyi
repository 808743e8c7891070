import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy.typing as npt

from framework.sampling import Draw
from framework_native.scheduling.plan import Chunk

def instruction_sets() -> list[tuple[str, bool]]: ...

class Storage(enum.Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int8 = ...

class Activation(enum.Enum):
    none = ...
    silu = ...
    gelu_tanh = ...
    relu = ...
    relu2 = ...
    gelu = ...
    clamped_swiglu = ...

class Matrix:
    inputs: int
    outputs: int
    gated: bool
    storage: Storage

class Norm:
    def write(self, values: Sequence[float], is_bias: bool, /) -> None: ...

class Vector:
    def write(self, values: Sequence[float], /) -> None: ...

class Rows:
    def array(self) -> npt.NDArray[Any]: ...

class Runtime:
    logs_routes: bool
    def __init__(self, instruction_set: str, threads: int, bfloat16: bool, int8: bool, /) -> None: ...
    def matrix(
        self, parts: Sequence[npt.NDArray[Any]], storage: Storage, gated: bool, bias: Sequence[float], /
    ) -> Matrix: ...
    def widen(self, matrix: Matrix, /) -> None: ...
    def release(self, matrix: Matrix, /) -> None: ...
    def take_routes(self) -> list[list[list[int]]]: ...
    def write_weights(self, matrix: Matrix, first: int, part: npt.NDArray[Any], storage: Storage, /) -> None: ...
    def write_bias(self, matrix: Matrix, first: int, bias: Sequence[float], /) -> None: ...
    def norm(self, weight: Sequence[float], bias: Sequence[float], epsilon: float, centered: bool, /) -> Norm: ...
    def vector(self, values: Sequence[float], /) -> Vector: ...
    def rows(self, capacity: int, width: int, selected: bool, /) -> Rows: ...
    def sample(
        self, logits: Rows, draws: Sequence[Draw], processed: Sequence[tuple[int, npt.NDArray[Any]]], /
    ) -> list[tuple[int, float, list[tuple[int, float]]] | None]: ...

class Adapter:
    def __init__(self, runtime: Runtime, /) -> None: ...
    def add(self, matrix: Matrix, down: npt.NDArray[Any], up: npt.NDArray[Any], /) -> None: ...

class CacheMemory:
    def __init__(self, units: int, unit_bytes: int, /) -> None: ...
    def copy_block(self, source: int, target: int, block_bytes: int, /) -> None: ...
    def release(self) -> None: ...

class KvCache:
    head_dim: int
    def __init__(
        self,
        runtime: Runtime,
        memory: CacheMemory,
        group: int,
        layers: int,
        block_size: int,
        kv_heads: int,
        head_dim: int,
        window: int,
        /,
    ) -> None: ...

class StateCache:
    def __init__(self, memory: CacheMemory, group: int, layers: int, size: int, /) -> None: ...

class Program:
    def __init__(self, runtime: Runtime, /) -> None: ...
    def embed(
        self,
        output: Rows,
        tokens: Matrix,
        positions: Matrix | None,
        first_token: int | None,
        scale: float,
        stand_in: int | None,
        /,
    ) -> None: ...
    def add_embedded(self, rows: Rows, level: int, /) -> None: ...
    def angles(self, output: Rows, frequencies: Sequence[float], scale: float, axes: Sequence[int], /) -> None: ...
    def linear(
        self,
        output: Rows,
        rows: Rows,
        matrix: Matrix,
        norm: Norm | None,
        activation: Activation,
        residual: Rows | None,
        /,
    ) -> None: ...
    def normalise(self, output: Rows, rows: Rows, norm: Norm, residual: Rows | None, /) -> None: ...
    def write_kv(
        self,
        qkv: Rows,
        cache: KvCache,
        layer: int,
        angles: Rows | None,
        query_heads: int,
        query_norm: Norm | None,
        key_norm: Norm | None,
        /,
    ) -> None: ...
    def write_latent(
        self,
        output: Rows,
        cache: KvCache,
        layer: int,
        absorbed: Rows,
        rotary: Rows,
        latents: Rows,
        angles: Rows,
        interleaved: bool,
        /,
    ) -> None: ...
    def attend(
        self,
        output: Rows,
        cache: KvCache,
        layer: int,
        queries: Rows,
        query_heads: int,
        window: int,
        scale: float,
        softcap: float,
        sinks: Vector | None,
        latent: int,
        bidirectional: bool,
        only_selected: bool,
        /,
    ) -> None: ...
    def short_conv(
        self, output: Rows, cache: StateCache, layer: int, rows: Rows, weights: Vector, bias: Vector | None, /
    ) -> None: ...
    def experts(
        self,
        output: Rows,
        rows: Rows,
        scores: Rows,
        norm: Norm | None,
        first: int,
        mlp_in: Sequence[Matrix],
        mlp_out: Sequence[Matrix],
        activation: Activation,
        chosen: int,
        normalised: bool,
        choice_bias: Vector | None,
        groups: int,
        chosen_groups: int,
        scale: float,
        expert_scales: Vector | None,
        /,
    ) -> None: ...
    def linear_per_head(self, output: Rows, rows: Rows, matrices: Sequence[Matrix], /) -> None: ...
    def position_scales(self, output: Rows, beta: float, period: int, /) -> None: ...
    def scale(self, output: Rows, rows: Rows, factor: Vector, residual: Rows | None, /) -> None: ...
    def multiply(self, output: Rows, rows: Rows, factors: Rows, first: int, /) -> None: ...
    def norm_columns(self, rows: Rows, norm: Norm, first: int, count: int, /) -> None: ...
    def columns(self, output: Rows, rows: Rows, ranges: Sequence[tuple[int, int]], /) -> None: ...
    def unselect(self, output: Rows, rows: Rows, /) -> None: ...
    def fold(self, output: Rows, rows: Rows, residual: Rows | None, /) -> None: ...
    def recur(
        self,
        output: Rows,
        cache: StateCache,
        layer: int,
        rows: Rows,
        key_heads: int,
        key_dim: int,
        conv_weights: Vector,
        conv_bias: Vector | None,
        log_decay_rates: Vector,
        step_bias: Vector,
        skip: Vector | None,
        norm: Vector | None,
        epsilon: float,
        /,
    ) -> None: ...
    def group_norm(self, output: Rows, rows: Rows, weight: Vector, size: int, epsilon: float, /) -> None: ...
    def gate(self, output: Rows, rows: Rows, gates: Rows, /) -> None: ...
    def cap(self, output: Rows, rows: Rows, limit: float, /) -> None: ...
    def select(self, output: Rows, rows: Rows, /) -> None: ...
    def call(self, output: Rows, write: Callable[[int], None], /) -> None: ...
    def run(
        self,
        chunks: Sequence[Chunk],
        selected: Sequence[int],
        adapters: dict[str, Adapter],
        rope_offsets: Sequence[tuple[int, npt.NDArray[Any]]] = (),
    ) -> None: ...
