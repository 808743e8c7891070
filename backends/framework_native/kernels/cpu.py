"""The compiled CPU kernels. After loading, a step calls no torch operator, whose threads would fight ours."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy.typing as npt
import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels import _cpu
from framework_native.kernels.inline import LOGIT_ROWS, InlineRunner
from framework_native.kernels.recorder import Recorder, Value
from framework_native.kernels.runner import CacheShape, Model
from framework_native.kernels.weights import INT8_BLOCK, LoraDelta
from framework_native.scheduling.plan import Plan


def _floats(tensor: torch.Tensor | None) -> list[float]:
    return [] if tensor is None else tensor.tolist()


def _bits(tensor: torch.Tensor, dtype: torch.dtype) -> npt.NDArray[Any]:
    """NumPy has no bfloat16."""
    return tensor.to("cpu", dtype).view(torch.int32 if dtype == torch.float32 else torch.int16).numpy()


def _storage(dtype: torch.dtype) -> _cpu.Storage:
    return _cpu.Storage[str(dtype).removeprefix("torch.")]


def _dtype_of(matrix: _cpu.Matrix) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, matrix.storage.name)
    return dtype


class CpuKernels:
    batch_invariant = True

    def __init__(self, name: str, dtype: torch.dtype, threads: int, int8: bool = False) -> None:
        self.name = name
        self.dtype = dtype
        self.threads = threads
        self._int8 = int8
        self._runtime = _cpu.Runtime(name, threads, dtype == torch.bfloat16, int8)

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 1 + 2 / INT8_BLOCK if self._int8 else self._packed_from(dtype).itemsize

    def _packed_from(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if self._int8 or self.dtype == torch.float32 else self.dtype

    def matrix(
        self, parts: Sequence[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False
    ) -> _cpu.Matrix:
        dtype = self._packed_from(functools.reduce(torch.promote_types, (part.dtype for part in parts)))
        arrays = [_bits(part, dtype) for part in parts]
        return self._runtime.matrix(arrays, _storage(dtype), gated, _floats(bias))

    def stack(self, matrices: Sequence[_cpu.Matrix]) -> Sequence[_cpu.Matrix]:
        return matrices

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> _cpu.Norm:
        return self._runtime.norm(_floats(weight), _floats(bias), epsilon, centered)

    def growth(self, matrix: _cpu.Matrix, dtype: torch.dtype) -> int:
        if _dtype_of(matrix) in (torch.float32, torch.int8, self._packed_from(dtype)):
            return 0
        return 2 * matrix.inputs * matrix.outputs * (1 + matrix.gated)

    def write_weights(self, matrix: _cpu.Matrix, first: int, part: torch.Tensor) -> None:
        if self.growth(matrix, part.dtype):
            self._runtime.widen(matrix)
        dtype = part.dtype if self._int8 else _dtype_of(matrix)
        self._runtime.write_weights(matrix, first, _bits(part, dtype), _storage(dtype))

    def write_bias(self, matrix: _cpu.Matrix, first: int, part: torch.Tensor) -> None:
        self._runtime.write_bias(matrix, first, _floats(part))

    def write_norm(self, norm: _cpu.Norm, values: torch.Tensor, is_bias: bool) -> None:
        norm.write(_floats(values), is_bias)

    def runner(self, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> "CpuRunner":
        return CpuRunner(self._runtime, model, shape, blocks, max_tokens)


class CpuRunner(InlineRunner[_cpu.Adapter]):
    def __init__(self, runtime: _cpu.Runtime, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> None:
        super().__init__(model)
        self._runtime = runtime
        self._cache = _cpu.KvCache(runtime, blocks, shape.block_size, shape.layers, shape.kv_heads, shape.head_dim)
        self._head_dim = shape.head_dim

        body = Recorder(runtime, self._cache, shape.head_dim)
        self._hidden: Value = model.forward(body)
        self._body, self._hidden_rows = body.build(self._hidden, max_tokens, given={})
        self._head, self._logits = self._record_from_hidden(model.logits)
        self._logits_tensor = torch.from_numpy(self._logits.array())

    def forward(self, plan: Plan) -> None:
        for source, target in plan.copies:
            self._cache.copy_block(source, target)
        self._body.run(plan.chunks, plan.logit_rows, self._adapters)

    def compute_logits(self, rows: range) -> torch.Tensor:
        self._head.run([], rows, {})
        return self._logits_tensor[: len(rows)]

    def compute_states(self, rows: range) -> torch.Tensor:
        program, states = self._states
        program.run([], rows, {})
        return torch.from_numpy(states.array()[: len(rows)])

    def pack_adapter(self, deltas: Iterable[LoraDelta]) -> _cpu.Adapter:
        adapter = _cpu.Adapter(self._runtime)
        for matrix, down, up in deltas:
            adapter.add(matrix, down.numpy(), up.numpy())
        return adapter

    def sleep(self) -> None:
        self._cache.release()

    @functools.cached_property
    def _states(self) -> tuple[_cpu.Program, _cpu.Rows]:
        return self._record_from_hidden(self._model.states)

    def _record_from_hidden(self, compute: Callable[[Recorder, Value], Value]) -> tuple[_cpu.Program, _cpu.Rows]:
        recorder = Recorder(self._runtime, self._cache, self._head_dim)
        result = compute(recorder, recorder.select(self._hidden))
        return recorder.build(result, LOGIT_ROWS, given={self._hidden: self._hidden_rows})

    def sample(self, draws: Sequence[Draw]) -> list[Token | None]:
        processed = [
            (index, draw.process(self._logits_tensor[draw.row]).contiguous().numpy())
            for index, draw in enumerate(draws)
            if draw.process is not None
        ]
        return [None if each is None else Token(*each) for each in self._runtime.sample(self._logits, draws, processed)]
