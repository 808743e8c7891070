"""A model's operations on the GPU. Each launches its kernels at once, and none waits for the device."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from framework_native.kernels.cuda import elementwise, experts, restoring, rowwise
from framework_native.kernels.cuda.adapters import Adapters
from framework_native.kernels.cuda.attention import Attend, AttentionKernels, TritonAttention
from framework_native.kernels.cuda.batch import Batch
from framework_native.kernels.cuda.cache import Cache
from framework_native.kernels.cuda.grouped import Groups
from framework_native.kernels.cuda.latent import write_latent
from framework_native.kernels.cuda.matmul_choice import Matmuls
from framework_native.kernels.cuda.recurrence import group_norm, recur, sigmoid_gate
from framework_native.kernels.cuda.short_conv import short_conv
from framework_native.kernels.cuda.weights import Joined, Matrix, Norm
from framework_native.kernels.operations import Activation, Attention, Convolution, GroupNorm, Mixture, Recurrence, Rope
from framework_native.parallel import collectives


@dataclass
class Stream:
    """The residual stream, `rows` + `delta`. It stays float32, and the next norm's kernel does the addition."""

    rows: Tensor
    delta: Tensor | None = None

    def map(self, pick: Callable[[Tensor], Tensor]) -> "Stream":
        return Stream(pick(self.rows), None if self.delta is None else pick(self.delta))

    def sum(self) -> Tensor:
        return self.rows if self.delta is None else self.rows + self.delta


@dataclass(frozen=True)
class Toolkit:
    """The kernels that were chosen for a model."""

    dtype: torch.dtype
    attention: AttentionKernels
    matmuls: Matmuls
    frequencies: dict[Rope, Tensor] = field(default_factory=dict)
    axes: dict[Rope, Tensor] = field(default_factory=dict)


class CudaOperations:
    def __init__(
        self, toolkit: Toolkit, cache: Cache, batch: Batch, adapters: Adapters | None = None, for_logits: bool = False
    ) -> None:
        self._toolkit = toolkit
        self._cache = cache
        self._batch = batch
        self._for_logits = for_logits
        self._attends: dict[int, Attend] = {}  # by cache group
        self._adapters = adapters if batch.layout.adapted else None
        self._groups: Groups | None = None  # of the rows, by adapter
        self._selected = False
        self.routes: list[experts.Routed] = []  # of each mixture of experts
        self._heads: dict[tuple[int, int], Groups] = {}  # by the numbers of rows and of heads

    def embed(
        self,
        tokens: Matrix,
        positions: Matrix | None,
        first_token: int | None = None,
        scale: float = 1.0,
        stand_in: int | None = None,
    ) -> Stream:
        ids = self._batch.tokens
        if self._batch.embedded is not None and stand_in is not None:
            ids = ids.index_fill(0, self._batch.embedded[0].long(), stand_in)
        rows = collectives.look_up(
            functools.partial(_rows_of, tokens), tokens.weight.shape[0], ids, first_token
        ).float()
        if scale != 1:
            rows *= scale
        if self._batch.embedded is not None and stand_in is None:
            places, vectors = self._batch.embedded
            vectors = vectors[:, : rows.shape[1]]
            rows[places] = torch.zeros_like(vectors) if first_token else vectors
        return Stream(rows, None if positions is None else _rows_of(positions, self._batch.positions))

    def add_embedded(self, rows: Stream, level: int) -> Stream:
        if self._batch.embedded is None:
            return rows
        (places, vectors), width = self._batch.embedded, rows.rows.shape[1]
        added = vectors.new_zeros(len(self._batch.tokens), width)
        added[places] = vectors.split(width, dim=1)[level]
        return Stream(rows.sum() + (added.index_select(0, self._batch.selected) if self._selected else added))

    def angles(self, rope: Rope) -> Tensor:
        positions, known = self._batch.positions, self._toolkit.frequencies
        if (frequencies := known.get(rope)) is None:
            frequencies = known[rope] = torch.tensor(rope.frequencies, dtype=torch.float32, device=positions.device)
        positions = positions[:, None]
        if rope.axes:
            if (axes := self._toolkit.axes.get(rope)) is None:
                axes = self._toolkit.axes[rope] = torch.tensor(rope.axes, device=positions.device)
            positions = positions + self._batch.rope_offsets.index_select(1, axes)
        angles = positions * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.scale)

    def linear(
        self,
        rows: Tensor | Stream,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Stream | None = None,
    ) -> Tensor | Stream:
        inputs, matmuls = self._inputs(rows, norm), self._toolkit.matmuls
        applied = activation if matrix.gated or activation != "none" else None
        if self._adapters is None:
            # 16 bits would round logits to steps of 1/8, and tie the best tokens.
            return _onto(residual, matmuls.linear(inputs, matrix, applied, in_float32=self._for_logits and not applied))
        if self._groups is None:
            owners = self._batch.adapters
            owners = owners.index_select(0, self._batch.selected) if self._selected else owners
            self._groups = Groups.of(owners, self._adapters.capacity)
        outputs = matmuls.linear(inputs, matrix)
        self._adapters.add_delta(outputs, inputs, matrix, self._groups)
        if applied is not None:
            outputs = rowwise.activate(outputs, applied, matrix.gated)
        return _onto(residual, outputs)

    def norm(self, rows: Tensor | Stream, norm: Norm, residual: Stream | None = None) -> Tensor | Stream:
        stream = rows if isinstance(rows, Stream) else Stream(rows.float())
        return _onto(residual, rowwise.add_and_norm(stream.rows, stream.delta, norm, torch.float32)[1])

    def write_kv(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        batch = self._batch.paged[attention.cache.group]
        return rowwise.rotate_and_cache(qkv, angles, attention, batch, *self._cache.keys_and_values[attention.cache])

    def write_latent(
        self, absorbed: Tensor, rotary: Tensor, latents: Tensor, angles: Tensor, attention: Attention, interleaved: bool
    ) -> Tensor:
        batch, (keys, _) = self._batch.paged[attention.cache.group], self._cache.keys_and_values[attention.cache]
        return write_latent(absorbed, rotary, latents, angles, interleaved, batch, keys, self._cache.block_size)

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        kernels, group = self._toolkit.attention, attention.cache.group
        cached = self._cache.keys_and_values[attention.cache]
        if attention.bidirectional and self._batch.embedded is not None and not isinstance(kernels, TritonAttention):
            own = TritonAttention(self._cache.block_size, batch_invariant=False)  # xformers has no such mask
            return own.for_step(self._batch.paged[group])(queries, *cached, attention).flatten(1)
        if group not in self._attends:
            self._attends[group] = kernels.for_step(self._batch.paged[group])
        return self._attends[group](queries, *cached, attention).flatten(1)

    def short_conv(self, rows: Tensor, convolution: Convolution) -> Tensor:
        batch, states = self._batch.states[convolution.cache.group], self._cache.states[convolution.cache]
        return short_conv(rows, convolution, batch, states, self._cache.state_stride)

    def recur(self, rows: Tensor, recurrence: Recurrence) -> Tensor:
        place = recurrence.convolution.cache
        return recur(
            rows, recurrence, self._batch.states[place.group], self._cache.states[place], self._cache.state_stride
        )

    def group_norm(self, rows: Tensor, norm: GroupNorm) -> Tensor:
        return group_norm(rows, norm, self._toolkit.dtype)

    def gate(self, rows: Tensor, gates: Tensor) -> Tensor:
        return sigmoid_gate(rows, gates)

    def experts(self, rows: Stream, mixture: Mixture, norm: Norm | None, activation: Activation) -> Tensor:
        inputs = self._inputs(rows, norm)
        routed = inputs if mixture.router_norm is None else self._inputs(rows, mixture.router_norm)
        scores = self._toolkit.matmuls.linear(routed, mixture.router, in_float32=True)  # 16 bits would tie experts
        if mixture.latent is not None:
            inputs = self._inputs(self.linear(inputs, mixture.latent), None)

        def log(owners: Tensor) -> None:
            self.routes.append(experts.Routed(owners, mixture.first, self._selected))

        return experts.run_experts(self._toolkit.matmuls, inputs, scores, mixture, activation, log)

    def linear_per_head(self, rows: Tensor, matrices: Matrix) -> Tensor:
        (heads, outputs, inputs), count = matrices.weight.shape, len(rows)
        if (groups := self._heads.get((count, heads))) is None:
            owners = torch.arange(heads, dtype=torch.int32, device=rows.device).repeat(count)
            groups = self._heads[count, heads] = Groups.of(owners, heads)
        apart = rows.view(-1, inputs)
        results = self._toolkit.matmuls.grouped(apart, matrices, groups, rows.new_empty(count * heads, outputs))
        if self._adapters is not None:
            slots = self._batch.adapters
            slots = slots.index_select(0, self._batch.selected) if self._selected else slots
            self._adapters.add_head_deltas(results, apart, matrices, slots)
        return results.view(count, -1)

    def position_scales(self, beta: float, period: int) -> Tensor:
        return (self._batch.positions[:, None] // period).float().log1p_().mul_(beta).add_(1)

    def scale(self, rows: Tensor | Stream, factor: Tensor, residual: Stream | None = None) -> Tensor | Stream:
        if isinstance(rows, Stream) and residual is None:
            return Stream(elementwise.multiply(rows.rows, rows.delta, factor, torch.float32))
        stream = rows if isinstance(rows, Stream) else Stream(rows)
        return _onto(residual, elementwise.multiply(stream.rows, stream.delta, factor, torch.float32))

    def multiply(self, rows: Tensor, factors: Tensor, first: int = 0) -> Tensor:
        return elementwise.multiply(rows, None, factors[:, first:], rows.dtype)

    def norm_columns(self, rows: Tensor, norm: Norm, first: int, count: int = 1) -> Tensor:
        return elementwise.norm_columns(rows, norm, first, count)

    def columns(self, rows: Tensor, ranges: Sequence[range]) -> Tensor:
        return torch.cat([rows[:, each.start : each.stop] for each in ranges], dim=1)

    def unselect(self, rows: Tensor) -> Tensor:
        # Padding may select a row again, and then holds the same values.
        whole = rows.new_zeros(len(self._batch.tokens), rows.shape[1])
        return whole.index_copy_(0, self._batch.selected.long(), rows)

    def fold(self, rows: Tensor, count: int, residual: Stream | None = None) -> Tensor | Stream:
        return _onto(residual, experts.fold(rows, count))

    def cap(self, rows: Tensor, limit: float) -> Tensor:
        return rows.div_(limit).tanh_().mul_(limit)

    def select(self, rows: Tensor | Stream) -> Tensor | Stream:
        def pick(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, self._batch.selected)

        self._selected, self._groups = True, None
        return rows.map(pick) if isinstance(rows, Stream) else pick(rows)

    def all_gather(self, rows: Tensor, widths: Sequence[int], residual: Stream | None = None) -> Tensor | Stream:
        return _onto(residual, collectives.all_gather(rows, widths))

    def all_reduce(self, rows: Tensor | Stream, residual: Stream | None = None) -> Tensor | Stream:
        if isinstance(rows, Tensor):
            return _onto(residual, collectives.all_reduce(rows))
        return Stream(collectives.all_reduce(rows.sum()), None if residual is None else residual.sum())

    def _inputs(self, rows: Tensor | Stream, norm: Norm | None) -> Tensor:
        if norm is None:
            return (rows if isinstance(rows, Tensor) else rows.sum()).to(self._toolkit.dtype)
        stream = rows if isinstance(rows, Stream) else Stream(rows.float())
        stream.rows, normed = rowwise.add_and_norm(stream.rows, stream.delta, norm, self._toolkit.dtype)
        stream.delta = None
        return normed


def _rows_of(table: Matrix, ids: Tensor) -> Tensor:
    assert not isinstance(table.weight, Joined)
    return restoring.look_up(table.weight, ids)


def _onto(residual: Tensor | Stream | None, rows: Tensor) -> Tensor | Stream:
    if isinstance(residual, Tensor):  # another part of the same block's result
        return residual.float() + rows
    return rows if residual is None else Stream(residual.sum(), rows)
