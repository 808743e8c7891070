"""Every kernel in plain torch: the twins that tests compare with, and the fallback where nothing is compiled."""

import functools
import math
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import torch
from torch import Tensor
from torch.nn import functional

from framework import sampling
from framework.backend import Token
from framework_native.kernels.inline import InlineRunner
from framework_native.kernels.operations import Activation, Attention, Mixture, Rope
from framework_native.kernels.runner import CacheShape, Model
from framework_native.kernels.weights import INT8_BLOCK, LoraDelta
from framework_native.parallel import collectives
from framework_native.scheduling.plan import Plan

_ACTIVATIONS: Mapping[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda rows: rows,
    "silu": functional.silu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True, eq=False)
class _Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    int8: bool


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

    def __init__(self, dtype: torch.dtype, int8: bool = False) -> None:
        self.dtype = dtype
        self._int8 = int8
        self.threads = torch.get_num_threads()

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 4  # torch cannot widen weights as it multiplies

    def _rounded(self, part: Tensor) -> Tensor:
        return _in_eight_bits(_own_floats(part), are_weights=True) if self._int8 else part.to("cpu", self.dtype)

    def matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None, gated: bool = False) -> _Matrix:
        weight = torch.cat([self._rounded(part) for part in parts]).float()
        return _Matrix(weight, None if bias is None else _own_floats(bias), gated, self._int8)

    def stack(self, matrices: Sequence[_Matrix]) -> Sequence[_Matrix]:
        return matrices

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> _Norm:
        return _Norm(_own_floats(weight), None if bias is None else _own_floats(bias), epsilon, centered)

    def growth(self, matrix: _Matrix, dtype: torch.dtype) -> int:
        return 0

    def write_weights(self, matrix: _Matrix, first: int, part: Tensor) -> None:
        matrix.weight[first : first + len(part)] = self._rounded(part)

    def write_bias(self, matrix: _Matrix, first: int, part: Tensor) -> None:
        cast(Tensor, matrix.bias)[first : first + len(part)].copy_(part)

    def write_norm(self, norm: _Norm, values: Tensor, is_bias: bool) -> None:
        cast(Tensor, norm.bias if is_bias else norm.weight).copy_(values)

    def runner(self, model: Model, shape: CacheShape, blocks: int, max_tokens: int) -> "ReferenceRunner":
        size = (blocks, shape.layers, 2, shape.block_size, shape.kv_heads, shape.head_dim)
        return ReferenceRunner(model, _mapped(size, self.dtype))


def _mapped(size: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Pages of its own, which go back to the system when it is dropped. The allocator might keep them."""
    pages = mmap.mmap(-1, math.prod(size) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(size)


class ReferenceRunner(InlineRunner[_Adapter]):
    def __init__(self, model: Model, cache: Tensor) -> None:
        super().__init__(model)
        self._cache = cache

    def forward(self, plan: Plan) -> None:
        for source, target in plan.copies:
            self._cache[target] = self._cache[source]
        self._operations = _Operations(plan, self._cache, self._adapters)
        self._hidden = self._model.forward(self._operations)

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
        self._cache = _mapped(self._cache.shape, self._cache.dtype)


class _Operations:
    def __init__(self, plan: Plan, cache: Tensor, adapters: Mapping[str, _Adapter]) -> None:
        self._plan = plan
        self._cache = cache
        self._tokens = torch.tensor([token for chunk in plan.chunks for token in chunk.tokens])
        self._lengths = [len(chunk.tokens) for chunk in plan.chunks]
        self._adapted = []  # each adapter in use, and for each row whether it uses it
        for digest in {chunk.adapter for chunk in plan.chunks if chunk.adapter is not None}:
            uses = torch.tensor([chunk.adapter == digest for chunk in plan.chunks for _ in chunk.tokens])
            self._adapted.append((adapters[digest], uses))
        self._selected = False  # from `select` on, all rows are those that want logits
        self._places = []  # for each chunk, the block and offset of every position up to its last
        for chunk in plan.chunks:
            positions = torch.arange(chunk.first_position + len(chunk.tokens))
            block_size = cache.shape[3]
            self._places.append((torch.tensor(chunk.blocks)[positions // block_size], positions % block_size))
        self._positions = torch.cat([chunk.first_position + torch.arange(len(chunk.tokens)) for chunk in plan.chunks])

    def embed(
        self, tokens: _Matrix, positions: _Matrix | None, first_token: int | None = None, scale: float = 1.0
    ) -> Tensor:
        ids, given = self._tokens.clone(), self._plan.embedded_rows()
        for own, _ in given:
            ids[own.start : own.stop] = 0
        rows = collectives.look_up(tokens.weight, ids, first_token) * scale
        for own, vectors in given:
            rows[own.start : own.stop] = 0 if first_token else torch.tensor(vectors)
        return rows if positions is None else rows + positions.weight[self._positions]

    def angles(self, rope: Rope) -> Tensor:
        angles = self._positions[:, None].float() * torch.tensor(rope.frequencies, dtype=torch.float32)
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
        rounded = _in_eight_bits(inputs, are_weights=False) if matrix.int8 else inputs.to(self._cache.dtype).float()
        rows = functional.linear(rounded, matrix.weight, matrix.bias)
        for adapter, uses in self._adapted:
            if delta := adapter.get(matrix):
                own = uses[self._plan.logit_rows] if self._selected else uses
                rows[own] += inputs[own] @ delta.down.T @ delta.up.T
        if matrix.gated:
            gate, up = rows.chunk(2, dim=-1)
            rows = _ACTIVATIONS[activation](gate) * up
        else:
            rows = _ACTIVATIONS[activation](rows)
        return rows if residual is None else rows + residual

    def norm(self, rows: Tensor, norm: _Norm, residual: Tensor | None = None) -> Tensor:
        return norm(rows) if residual is None else norm(rows) + residual

    def attention(self, qkv: Tensor, angles: Tensor | None, attention: Attention) -> Tensor:
        kv_heads, head_dim = self._cache.shape[-2:]
        heads = qkv.unflatten(-1, (-1, head_dim))
        queries, keys, values = heads.split([attention.query_heads, kv_heads, kv_heads], dim=1)
        queries = _rotate(queries if attention.query_norm is None else attention.query_norm(queries), angles)
        keys = _rotate(keys if attention.key_norm is None else attention.key_norm(keys), angles)

        layer = self._cache[:, attention.layer]
        entries = torch.stack([keys, values], dim=1).to(layer.dtype)
        for (blocks, offsets), new in zip(self._places, entries.split(self._lengths), strict=True):
            layer[blocks[-len(new) :], :, offsets[-len(new) :]] = new
        outputs = [
            _attend(chunk_queries, layer[blocks, :, offsets].float(), attention)
            for (blocks, offsets), chunk_queries in zip(self._places, queries.split(self._lengths), strict=True)
        ]
        return torch.cat(outputs).flatten(1)

    def experts(self, rows: Tensor, mixture: Mixture, norm: _Norm, activation: Activation) -> Tensor:
        weights, chosen = self.linear(rows, mixture.router, norm=norm).softmax(-1).topk(mixture.chosen)
        if mixture.normalised:
            weights = weights / weights.sum(-1, keepdim=True)
        results = rows.new_zeros(*chosen.shape, rows.shape[1])
        for expert, (mlp_in, mlp_out) in enumerate(zip(mixture.mlp_in, mixture.mlp_out, strict=True), mixture.first):
            if (uses := chosen == expert).any():
                inner = self.linear(rows[uses.any(-1)], mlp_in, norm=norm, activation=activation)
                results[uses] = self.linear(inner, mlp_out) * weights[uses][:, None]
        return results.flatten(1)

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


def _rotate(heads: Tensor, angles: Tensor | None) -> Tensor:
    if angles is None:
        return heads
    turning, still = heads.tensor_split([angles.shape[1]], dim=-1)
    (low, high), (cosine, sine) = turning.chunk(2, dim=-1), angles[:, None].chunk(2, dim=-1)
    return torch.cat([low * cosine - high * sine, high * cosine + low * sine, still], dim=-1)


def _attend(queries: Tensor, entries: Tensor, attention: Attention) -> Tensor:
    """`queries` are the last of the positions in `entries`, which is [position, key or value, head, dimension]."""
    keys, values = entries.permute(1, 2, 0, 3)
    positions = torch.arange(len(entries))
    distance = positions[-len(queries) :, None] - positions
    visible = (distance >= 0) & (distance < (attention.window or len(entries)))
    if attention.softcap is not None:
        keys, values = (each.repeat_interleave(queries.shape[1] // len(keys), dim=0) for each in (keys, values))
        scores = (queries.transpose(0, 1) @ keys.mT * attention.scale / attention.softcap).tanh() * attention.softcap
        return torch.matmul(scores.masked_fill(~visible, -torch.inf).softmax(-1), values).transpose(0, 1)
    mixed = functional.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, scale=attention.scale, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)
