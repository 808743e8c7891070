"""The compiled CPU kernels. After loading, a step calls no torch operator, whose threads would fight ours."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from framework.backend import Token
from framework.sampling import Draw
from framework_native.kernels import _cpu, cpu_quantised
from framework_native.kernels.cpu_quantised import bits_of, storage_of
from framework_native.kernels.hooks import HostHooks
from framework_native.kernels.inline import LOGIT_ROWS, InlineRunner
from framework_native.kernels.quantised import QuantisedWeight
from framework_native.kernels.recorder import Recorder, Value
from framework_native.kernels.runner import Model, Routes
from framework_native.kernels.weights import INT8_BLOCK, LoraDelta, Part, Weight
from framework_native.scheduling.cache_layout import CacheLayout, GroupLayout, Paged
from framework_native.scheduling.plan import StepPlan

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}  # by the formats it packs


def _floats(tensor: torch.Tensor | None) -> list[float]:
    return [] if tensor is None else tensor.tolist()


def _layout_of(part: Part) -> Hashable:
    return cpu_quantised.scheme_of(part) if isinstance(part, QuantisedWeight) else part.was_quantised


def _dtype_of(matrix: _cpu.Matrix) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, matrix.storage.name)
    return dtype


class CpuKernels:
    batch_invariant = True
    keeps_packed = True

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

    def matrix(self, parts: Sequence[Part], bias: torch.Tensor | None = None, gated: bool = False) -> _cpu.Matrix:
        pieces = [list(alike) for _, alike in itertools.groupby(parts, _layout_of)]
        if len(pieces) == 1:
            return self._piece(parts, _floats(bias), gated)
        return self._runtime.join([self._piece(piece, [], False) for piece in pieces], gated, _floats(bias))

    def _piece(self, parts: Sequence[Part], bias: list[float], gated: bool) -> _cpu.Matrix:
        quantised = [part for part in parts if isinstance(part, QuantisedWeight)]
        if quantised and quantised[0].has_whole_lines:
            return cpu_quantised.pack(self._runtime, quantised, bias, gated)
        values = [part.values() for part in parts]
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in values))
        is_exact = isinstance(parts[0], QuantisedWeight) or parts[0].was_quantised
        dtype = dtype if is_exact else self._packed_from(dtype)
        arrays = [bits_of(each.to(dtype)) for each in values]
        return self._runtime.matrix(arrays, storage_of(dtype), gated, bias, is_exact)

    def stack(self, matrices: Sequence[_cpu.Matrix]) -> Sequence[_cpu.Matrix]:
        return matrices

    def norm(self, weight: torch.Tensor, bias: torch.Tensor | None, epsilon: float, centered: bool) -> _cpu.Norm:
        return self._runtime.norm(_floats(weight), _floats(bias), epsilon, centered)

    def vector(self, values: torch.Tensor) -> _cpu.Vector:
        return self._runtime.vector(_floats(values))

    def growth(self, matrix: _cpu.Matrix, dtype: torch.dtype) -> int:
        if _dtype_of(matrix) in (torch.float32, torch.int8, self._packed_from(dtype)):
            return 0
        return 2 * matrix.inputs * matrix.outputs * (1 + matrix.gated)

    def release(self, matrices: Sequence[_cpu.Matrix]) -> Callable[[], None]:
        for matrix in matrices:
            self._runtime.release(matrix)
        return lambda: None  # the pages come back as they are written

    def write_weights(self, matrix: _cpu.Matrix, first: int, part: Weight) -> None:
        if self.growth(matrix, _DTYPES[part.format]):
            self._runtime.widen(matrix)
        dtype = _DTYPES[part.format] if self._int8 else _dtype_of(matrix)
        self._runtime.write_weights(matrix, first, bits_of(part.data.to(dtype)), storage_of(dtype))

    def write_bias(self, matrix: _cpu.Matrix, first: int, part: torch.Tensor) -> None:
        self._runtime.write_bias(matrix, first, _floats(part))

    def write_norm(self, norm: _cpu.Norm, values: torch.Tensor, is_bias: bool) -> None:
        norm.write(_floats(values), is_bias)

    def write_vector(self, vector: _cpu.Vector, values: torch.Tensor) -> None:
        vector.write(_floats(values))

    def runner(self, model: Model, cache: CacheLayout, max_tokens: int) -> "CpuRunner":
        return CpuRunner(self._runtime, model, cache, max_tokens)


class _HookRecorder(Recorder):
    def hook(self, hooks: HostHooks, layer: int, stream: Value) -> Value:
        def place(program: _cpu.Program, rows: _cpu.Rows) -> None:
            view = rows.array()
            program.call(rows, lambda _: hooks.run(layer, view))

        return self._record(place, stream)


class CpuRunner(InlineRunner[_cpu.Adapter]):
    def __init__(self, runtime: _cpu.Runtime, model: Model, cache: CacheLayout, max_tokens: int) -> None:
        super().__init__(model)
        self._runtime = runtime
        self._layout = cache
        self._max_tokens = max_tokens
        self._memory = _cpu.CacheMemory(cache.total_units, cache.unit_bytes)
        self._caches = [self._view(number, group) for number, group in enumerate(cache.groups)]

        body = Recorder(runtime, self._caches)
        self._hidden: Value = model.forward(body)
        self._body, self._hidden_rows = body.build(self._hidden, max_tokens, given={})
        self._head, self._logits = self._record_from_hidden(model.logits)
        self._logits_tensor = torch.from_numpy(self._logits.array())

    def forward(self, plan: StepPlan) -> None:
        for group, source, target in plan.copies:
            self._memory.copy_block(source, target, self._layout.groups[group].block_bytes)
        (self._hooked_body if self._hooks.planned else self._body).run(
            plan.chunks, plan.logit_rows, self._adapters, plan.rope_offsets
        )

    def forward_with_routes(self, plan: StepPlan) -> Routes:
        self._runtime.logs_routes = True
        try:
            self.forward(plan)
        finally:
            self._runtime.logs_routes, routes = False, self._runtime.take_routes()
        return routes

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
        self._memory.release()

    def _view(self, number: int, group: GroupLayout) -> _cpu.KvCache | _cpu.StateCache:
        if not isinstance(spec := group.spec, Paged):
            return _cpu.StateCache(self._memory, number, group.layers, spec.size)
        shape = self._layout.block_size, spec.kv_heads, spec.head_dim
        return _cpu.KvCache(self._runtime, self._memory, number, group.layers, *shape, spec.window or 0)

    @functools.cached_property
    def _hooked_body(self) -> _cpu.Program:
        """The same model, with a call to Python after each layer. Steps without hooks never run it."""
        body = _HookRecorder(self._runtime, self._caches)
        hidden = self._model.forward(body, functools.partial(body.hook, self._hooks))
        return body.build(hidden, self._max_tokens, given={hidden: self._hidden_rows})[0]

    @functools.cached_property
    def _states(self) -> tuple[_cpu.Program, _cpu.Rows]:
        return self._record_from_hidden(self._model.states)

    def _record_from_hidden(self, compute: Callable[[Recorder, Value], Value]) -> tuple[_cpu.Program, _cpu.Rows]:
        recorder = Recorder(self._runtime, self._caches)
        result = compute(recorder, recorder.select(self._hidden))
        return recorder.build(result, LOGIT_ROWS, given={self._hidden: self._hidden_rows})

    def sample(self, draws: Sequence[Draw]) -> list[Token | None]:
        processed = [
            (index, draw.process(self._logits_tensor[draw.row]).contiguous().numpy())
            for index, draw in enumerate(draws)
            if draw.process is not None
        ]
        return [None if each is None else Token(*each) for each in self._runtime.sample(self._logits, draws, processed)]
