"""Every kernel in plain torch: the twins that tests compare with, and the fallback where nothing is compiled."""

import functools
import math
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

import torch
from torch import Tensor
from torch.nn import functional

from framework import sampling
from framework.backend import Token
from framework_native.kernels import reference_states
from framework_native.kernels.inline import InlineRunner
from framework_native.kernels.operations import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    Attention,
    Convolution,
    GroupNorm,
    Mixture,
    Recurrence,
    Rope,
)
from framework_native.kernels.quantised import QuantisedWeight
from framework_native.kernels.runner import Model, Routes
from framework_native.kernels.weights import INT8_BLOCK, LoraDelta, Part, Weight, release_tensors
from framework_native.parallel import collectives
from framework_native.scheduling.cache_layout import CacheLayout, CachePlace, Paged
from framework_native.scheduling.plan import Chunk, Embedded, StepPlan

_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda rows: rows,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda rows: rows.relu().square(),
    "gelu": functional.gelu,
    "clamped_swiglu": lambda rows: (gate := rows.clamp(max=SWIGLU_LIMIT)) * (SWIGLU_ALPHA * gate).sigmoid(),
}


class _Rounding(NamedTuple):
    """How the inputs of some of a matrix's outputs are rounded."""

    outputs: int
    int8: bool
    order: Tensor | None = None  # in which they make blocks

    def apply(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if not self.int8:
            return rows.to(dtype).float()
        if self.order is None:
            return _in_eight_bits(rows, are_weights=False)
        return _in_eight_bits(rows[:, self.order], are_weights=False)[:, self.order.argsort()]


@dataclass(frozen=True, eq=False)
class _Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    roundings: Sequence[_Rounding]


@dataclass(frozen=True)
class _Norm:
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    centered: bool

    def __call__(self, rows: Tensor) -> Tensor:
        if self.centered:
            rows = rows - rows.mean(-1, keepdim=True)
        rows = rows * (rows.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * self.weight
        return rows if self.bias is None else rows + self.bias


_Adapter: TypeAlias = dict[_Matrix, LoraDelta]


def _own_floats(tensor: Tensor) -> Tensor:
    """A copy, since a checkpoint's tensors are views of its file."""
    return tensor.to("cpu", torch.float32, copy=True)


def _in_eight_bits(rows: Tensor, are_weights: bool) -> Tensor:
    """Each block as whole multiples of a 127th of its largest. For weights that scale is rounded up to bfloat16."""
    blocks = functional.pad(rows, (0, -rows.shape[1] % INT8_BLOCK)).unflatten(1, (-1, INT8_BLOCK))
    largest = blocks.abs().amax(-1, keepdim=True)
    scales = largest / 127
    if are_weights:
        scales = ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32).where(scales.isfinite(), scales)
        levels = blocks / scales.where(scales != 0, 1)
    else:
        levels = blocks * (torch.tensor(127.0) / largest).where(largest > 1e-30, 0)
    return torch.flatten(levels.round() * scales, 1)[:, : rows.shape[1]]


class ReferenceKernels:
    name = "reference"
    batch_invariant = False
    keeps_packed = False

    def __init__(self, dtype: torch.dtype, int8: bool = False) -> None:
        self.dtype = dtype
        self._int8 = int8
        self.threads = torch.get_num_threads()

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 4  # torch cannot widen weights as it multiplies

    def _rounded(self, weight: Part) -> Tensor:
        part = weight.values()
        if isinstance(weight, QuantisedWeight) or weight.was_quantised:
            return part.cpu()
        return _in_eight_bits(_own_floats(part), are_weights=True) if self._int8 else part.to("cpu", self.dtype)

    def _roundings(self, parts: Sequence[Part]) -> list[_Rounding]:
        if not self._int8:
            return [_Rounding(sum(part.outputs for part in parts), False)]
        return [
            _Rounding(part.outputs, part.unit != 0, None if part.order is None else part.order.clone())
            if isinstance(part, QuantisedWeight)
            else _Rounding(part.outputs, not part.was_quantised)
            for part in parts
        ]

    def matrix(self, parts: Sequence[Part], bias: Tensor | None = None, gated: bool = False) -> _Matrix:
        weight = torch.cat([self._rounded(part) for part in parts]).float()
        return _Matrix(weight, None if bias is None else _own_floats(bias), gated, self._roundings(parts))

    def stack(self, matrices: Sequence[_Matrix]) -> Sequence[_Matrix]:
        return matrices

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> _Norm:
        return _Norm(_own_floats(weight), None if bias is None else _own_floats(bias), epsilon, centered)

    def vector(self, values: Tensor) -> Tensor:
        return _own_floats(values)

    def release(self, matrices: Sequence[_Matrix]) -> Callable[[], None]:
        return release_tensors(matrix.weight for matrix in matrices)

    def growth(self, matrix: _Matrix, dtype: torch.dtype) -> int:
        return 0

    def write_weights(self, matrix: _Matrix, first: int, part: Weight) -> None:
        matrix.weight[first : first + part.outputs] = self._rounded(part)

    def write_bias(self, matrix: _Matrix, first: int, part: Tensor) -> None:
        cast(Tensor, matrix.bias)[first : first + len(part)].copy_(part)

    def write_norm(self, norm: _Norm, values: Tensor, is_bias: bool) -> None:
        cast(Tensor, norm.bias if is_bias else norm.weight).copy_(values)

    def write_vector(self, vector: Tensor, values: Tensor) -> None:
        vector.copy_(values)

    def runner(self, model: Model, cache: CacheLayout, max_tokens: int) -> "ReferenceRunner":
        return ReferenceRunner(model, cache, self.dtype)


def _group_views(buffer: Tensor, layout: CacheLayout, dtype: torch.dtype) -> list[Tensor]:
    """Of a buffer of bytes: [block, layer, key or value, position, head, dimension], or [block, layer, state].

    Blocks are numbered by their offsets, so neighbouring numbers may overlap. The pool never uses both at once.
    """
    views = []
    for spec, layers, _, units in layout.groups:
        shape: tuple[int, ...]
        if isinstance(spec, Paged):
            values, shape = buffer.view(dtype), (layers, 2, layout.block_size, spec.kv_heads, spec.head_dim)
        else:
            values, shape = buffer.view(torch.float32), (layers, spec.size)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        blocks = layout.total_units - units + 1
        views.append(values.as_strided((blocks, *shape), (layout.unit_bytes // values.itemsize, *strides)))
    return views


class ReferenceRunner(InlineRunner[_Adapter]):
    def __init__(self, model: Model, cache: CacheLayout, dtype: torch.dtype) -> None:
        super().__init__(model)
        self._layout = cache
        self._dtype = dtype
        self._caches = self._new_caches()

    def forward(self, plan: StepPlan) -> None:
        for group, source, target in plan.copies:
            self._caches[group][target] = self._caches[group][source]
        self._operations = _Operations(plan, self._caches, self._dtype, self._adapters)
        self._hidden = self._model.forward(self._operations, self._after_layer if self._hooks.planned else None)

    def _after_layer(self, layer: int, rows: Tensor) -> Tensor:
        self._hooks.run(layer, rows.numpy())
        return rows

    def forward_with_routes(self, plan: StepPlan) -> Routes:
        self.forward(plan)
        return [each.tolist() for each in self._operations.routes]

    def compute_logits(self, rows: range) -> Tensor:
        logits: Tensor = self._model.logits(self._operations, self._hidden[rows.start : rows.stop])
        self._logits = logits
        return logits

    def sample(self, draws: Sequence[sampling.Draw]) -> list[Token | None]:
        return sampling.sample(self._logits, draws)

    def compute_states(self, rows: range) -> Tensor:
        states: Tensor = self._model.states(self._operations, self._hidden[rows.start : rows.stop])
        return states

    def pack_adapter(self, deltas: Iterable[LoraDelta]) -> _Adapter:
        return {delta.matrix: delta for delta in deltas}

    def sleep(self) -> None:
        vars(self).pop("_operations", None)  # it holds the cache
        self._caches = self._new_caches()

    def _new_caches(self) -> list[Tensor]:
        """In pages of their own, which go back to the system when they are dropped. The allocator might keep them."""
        pages = mmap.mmap(-1, self._layout.total_bytes, access=mmap.ACCESS_COPY)
        return _group_views(torch.frombuffer(pages, dtype=torch.uint8), self._layout, self._dtype)


class _Operations:
    def __init__(
        self, plan: StepPlan, caches: Sequence[Tensor], dtype: torch.dtype, adapters: Mapping[str, _Adapter]
    ) -> None:
        self._plan = plan
        self._caches = caches
        self._dtype = dtype
        self._tokens = torch.tensor([token for chunk in plan.chunks for token in chunk.tokens])
        self._lengths = [len(chunk.tokens) for chunk in plan.chunks]
        self._adapted = []  # each adapter in use, and for each row whether it uses it
        for digest in {chunk.adapter for chunk in plan.chunks if chunk.adapter is not None}:
            uses = torch.tensor([chunk.adapter == digest for chunk in plan.chunks for _ in chunk.tokens])
            self._adapted.append((adapters[digest], uses))
        self.routes: list[Tensor] = []  # of each mixture of experts
        self._selected = False  # from `select` on, all rows are those that want logits
        self._positions = torch.cat([chunk.first_position + torch.arange(len(chunk.tokens)) for chunk in plan.chunks])

    def embed(
        self,
        tokens: _Matrix,
        positions: _Matrix | None,
        first_token: int | None = None,
        scale: float = 1.0,
        stand_in: int | None = None,
    ) -> Tensor:
        ids, given = self._tokens.clone(), self._plan.embedded_rows()
        for own, _ in given:
            ids[own.start : own.stop] = stand_in or 0
        rows = collectives.look_up(tokens.weight.__getitem__, len(tokens.weight), ids, first_token) * scale
        for own, vectors in given if stand_in is None else ():
            rows[own.start : own.stop] = 0 if first_token else torch.tensor(vectors[:, : rows.shape[1]])
        return rows if positions is None else rows + positions.weight[self._positions]

    def add_embedded(self, rows: Tensor, level: int) -> Tensor:
        if not (given := self._plan.embedded_rows()):
            return rows
        added = rows.new_zeros(len(self._tokens), rows.shape[1])
        for own, vectors in given:
            added[own.start : own.stop] = torch.tensor(vectors).split(rows.shape[1], dim=1)[level]
        return rows + (added[self._plan.logit_rows] if self._selected else added)

    def angles(self, rope: Rope) -> Tensor:
        positions = self._positions[:, None]
        if rope.axes and self._plan.rope_offsets:
            positions = positions.repeat(1, len(rope.axes))
            for row, offsets in self._plan.rope_offsets:
                positions[row : row + len(offsets)] += torch.tensor(offsets[:, rope.axes])
        angles = positions.float() * torch.tensor(rope.frequencies, dtype=torch.float32)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * rope.scale

    def linear(
        self,
        rows: Tensor,
        matrix: _Matrix,
        *,
        norm: _Norm | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
    ) -> Tensor:
        inputs = rows if norm is None else norm(rows)
        sizes = [each.outputs for each in matrix.roundings]
        biases = [None] * len(sizes) if matrix.bias is None else matrix.bias.split(sizes)
        rounded = (each.apply(inputs, self._dtype) for each in matrix.roundings)
        rows = torch.cat(list(map(functional.linear, rounded, matrix.weight.split(sizes), biases)), dim=1)
        for adapter, uses in self._adapted:
            if delta := adapter.get(matrix):
                own = uses[self._plan.logit_rows] if self._selected else uses
                rows[own] += inputs[own] @ delta.down.T @ delta.up.T
        if matrix.gated:
            gate, up = rows.chunk(2, dim=-1)
            if activation == "clamped_swiglu":
                up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1
            rows = _ACTIVATIONS[activation](gate) * up
        else:
            rows = _ACTIVATIONS[activation](rows)
        return rows if residual is None else rows + residual

    def norm(self, rows: Tensor, norm: _Norm, residual: Tensor | None = None) -> Tensor:
        return norm(rows) if residual is None else norm(rows) + residual

    def write_kv(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        layer = self._layer(attention.cache)
        kv_heads, head_dim = layer.shape[-2:]
        heads = qkv.unflatten(-1, (-1, head_dim))
        queries, keys, values = heads.tensor_split([attention.query_heads, attention.query_heads + kv_heads], dim=1)
        queries = _rotate(queries if attention.query_norm is None else attention.query_norm(queries), angles)
        if keys.shape[1]:
            keys = _rotate(keys if attention.key_norm is None else attention.key_norm(keys), angles)
            self._write_entries(attention.cache, torch.stack([keys, values], dim=1))
        return queries

    def write_latent(
        self, absorbed: Tensor, rotary: Tensor, latents: Tensor, angles: Tensor, attention: Attention, interleaved: bool
    ) -> Tensor:
        def assembled(still: Tensor, turning: Tensor) -> Tensor:
            still, turning = still.unflatten(1, (-1, attention.latent)), turning.unflatten(1, (-1, angles.shape[1]))
            if interleaved:
                turning = torch.cat([turning[..., ::2], turning[..., 1::2]], dim=-1)
            return torch.cat([still, _rotate(turning, angles)], dim=-1)

        keys = assembled(*latents.tensor_split([attention.latent], dim=1))
        self._write_entries(attention.cache, keys.view(len(keys), 2, 1, -1))
        return assembled(absorbed, rotary)

    def _write_entries(self, place: CachePlace, entries: Tensor) -> None:
        layer = self._layer(place)
        for chunk, new in zip(self._plan.chunks, entries.to(layer.dtype).split(self._lengths), strict=True):
            blocks, offsets = self._slots(chunk, place.group, chunk.first_position)
            layer[blocks, :, offsets] = new

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        layer, outputs = self._layer(attention.cache), []
        for chunk, own in zip(self._plan.chunks, queries.split(self._lengths), strict=True):
            unseen = max(0, chunk.first_position + 1 - attention.window) if attention.window else 0
            blocks, offsets = self._slots(chunk, attention.cache.group, unseen)
            # Zeros stand in for what the window has passed, so that the sums keep their order.
            entries = functional.pad(layer[blocks, :, offsets].float(), (0, 0, 0, 0, 0, 0, unseen, 0))
            outputs.append(_attend(own, entries, attention, chunk.embedded if attention.bidirectional else ()))
        return torch.cat(outputs).flatten(1)

    def short_conv(self, rows: Tensor, convolution: Convolution) -> Tensor:
        before, after, values = rows.chunk(3, dim=1)
        states = self._layer(convolution.cache)
        return after * reference_states.convolve(before * values, convolution, self._plan.chunks, states)

    def recur(self, rows: Tensor, recurrence: Recurrence) -> Tensor:
        return reference_states.recur(rows, recurrence, self._plan.chunks, self._layer(recurrence.convolution.cache))

    def group_norm(self, rows: Tensor, norm: GroupNorm) -> Tensor:
        return reference_states.group_norm(rows, norm)

    def gate(self, rows: Tensor, gates: Tensor) -> Tensor:
        return rows * gates.sigmoid()

    def experts(self, rows: Tensor, mixture: Mixture, norm: _Norm | None, activation: Activation) -> Tensor:
        weights, chosen = _route(self.linear(rows, mixture.router, norm=mixture.router_norm or norm), mixture)
        if mixture.latent is not None:
            rows, norm = self.linear(rows, mixture.latent, norm=norm), None
        self.routes.append(chosen)
        results = rows.new_zeros(*chosen.shape, rows.shape[1])
        for expert, (mlp_in, mlp_out) in enumerate(zip(mixture.mlp_in, mixture.mlp_out, strict=True), mixture.first):
            if (uses := chosen == expert).any():
                inner = self.linear(rows[uses.any(-1)], mlp_in, norm=norm, activation=activation)
                results[uses] = self.linear(inner, mlp_out) * weights[uses][:, None]
        return results.flatten(1)

    def linear_per_head(self, rows: Tensor, matrices: Sequence[_Matrix]) -> Tensor:
        return torch.cat(list(map(self.linear, rows.chunk(len(matrices), dim=1), matrices)), dim=1)

    def position_scales(self, beta: float, period: int) -> Tensor:
        return 1 + beta * (self._positions[:, None] // period).log1p()

    def scale(self, rows: Tensor, factor: Tensor, residual: Tensor | None = None) -> Tensor:
        return rows * factor if residual is None else rows * factor + residual

    def multiply(self, rows: Tensor, factors: Tensor, first: int = 0) -> Tensor:
        flat = rows.flatten(1)
        return (flat * factors[:, first : first + flat.shape[1]]).view(rows.shape)

    def norm_columns(self, rows: Tensor, norm: _Norm, first: int, count: int = 1) -> Tensor:
        before, own, after = rows.tensor_split([first, first + count * len(norm.weight)], dim=1)
        return torch.cat([before, norm(own.unflatten(1, (count, -1))).flatten(1), after], dim=1)

    def columns(self, rows: Tensor, ranges: Sequence[range]) -> Tensor:
        return torch.cat([rows[:, each.start : each.stop] for each in ranges], dim=1)

    def unselect(self, rows: Tensor) -> Tensor:
        whole = rows.new_zeros(len(self._tokens), rows.shape[1])
        whole[self._plan.logit_rows] = rows
        return whole

    def fold(self, rows: Tensor, count: int, residual: Tensor | None = None) -> Tensor:
        rows = rows.unflatten(1, (count, -1)).sum(1)
        return rows if residual is None else rows + residual

    def cap(self, rows: Tensor, limit: float) -> Tensor:
        return (rows / limit).tanh() * limit

    def select(self, rows: Tensor) -> Tensor:
        self._selected = True
        return rows[self._plan.logit_rows]

    def all_gather(self, rows: Tensor, widths: Sequence[int], residual: Tensor | None = None) -> Tensor:
        rows = collectives.all_gather(rows, widths)
        return rows if residual is None else rows + residual

    def all_reduce(self, rows: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = collectives.all_reduce(rows)
        return rows if residual is None else rows + residual

    def _layer(self, place: CachePlace) -> Tensor:
        return self._caches[place.group][:, place.layer]

    def _slots(self, chunk: Chunk, group: int, first: int) -> tuple[Tensor, Tensor]:
        """The block and the offset in it of each position from `first` to the chunk's end."""
        positions, block_size = (
            torch.arange(first, chunk.first_position + len(chunk.tokens)),
            self._caches[group].shape[3],
        )
        return torch.tensor(list(chunk.tables[group]))[positions // block_size], positions % block_size


def _route(scores: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Each row's experts' weights and numbers, best first."""
    weights = merits = scores.softmax(-1)
    if mixture.choice_bias is not None:
        weights = scores.sigmoid()
        merits = weights + mixture.choice_bias
    if mixture.chosen_groups < mixture.groups:
        grouped = merits.unflatten(1, (mixture.groups, -1))
        dropped = grouped.topk(2).values.sum(-1).topk(mixture.groups - mixture.chosen_groups, largest=False).indices
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = merits.topk(mixture.chosen).indices
    weights = weights.gather(1, chosen)
    if mixture.normalised:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if mixture.expert_scales is not None:
        weights = weights * mixture.expert_scales[chosen]
    return weights * mixture.scale, chosen


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    turning, still = heads.tensor_split([angles.shape[1]], dim=-1)
    (low, high), (cosine, sine) = turning.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine, still], dim=-1)


def _attend(queries: Tensor, entries: Tensor, attention: Attention, spans: Sequence[Embedded]) -> Tensor:
    """`queries` are the last of the positions in `entries`, which is [position, key or value, head, dimension]."""
    keys, values = entries.permute(1, 2, 0, 3)
    if attention.latent:
        keys = torch.cat([keys, values], dim=-1)
        values = keys[..., : attention.latent]
    positions = torch.arange(len(entries))
    distance = positions[-len(queries) :, None] - positions
    visible, first = distance >= 0, len(entries) - len(queries)
    for start, vectors in spans:
        visible[start - first : start - first + len(vectors), start : start + len(vectors)] = True
    visible &= distance < (attention.window or len(entries))
    if attention.softcap is not None or attention.sinks is not None:
        keys, values = (each.repeat_interleave(queries.shape[1] // len(keys), dim=0) for each in (keys, values))
        scores = queries.transpose(0, 1) @ keys.mT * attention.scale
        if attention.softcap is not None:
            scores = (scores / attention.softcap).tanh() * attention.softcap
        scores = scores.masked_fill(~visible, -torch.inf)
        if attention.sinks is not None:
            scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(queries), 1)], dim=-1)
        return torch.matmul(scores.softmax(-1)[..., : len(entries)], values).transpose(0, 1)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)
