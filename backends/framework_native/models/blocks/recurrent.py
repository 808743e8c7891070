"""Layers whose memory is a matrix for each head, and not keys and values: Gated DeltaNet and Mamba-2."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from framework_native.kernels.operations import Convolution, GroupNorm, Operations, Recurrence, Rows
from framework_native.kernels.weights import Vector
from framework_native.models.blocks.block import Block, ForwardPass, LoadedBlock, load_projection
from framework_native.models.linear import Linear
from framework_native.models.loader import Loader
from framework_native.models.shard import Shard
from framework_native.scheduling.cache_layout import State


class _Grouping(NamedTuple):
    """Heads share keys as attention's query heads do, so ranks split them in the same way."""

    query_heads: int
    kv_heads: int


def _columns(heads: range, size: int, start: int = 0) -> range:
    return range(start + heads.start * size, start + heads.stop * size)


@dataclass(frozen=True, kw_only=True)
class _Recurrent(Block):
    heads: int
    key_heads: int  # each serves as many consecutive heads as the others
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    norm: str | None = "input_layernorm"
    mixer: str  # the module that holds the rest

    def cache(self, shard: Shard) -> State:
        key_heads, heads = map(len, self._own_heads(shard))
        channels = 2 * key_heads * self.key_dim + heads * self.value_dim
        return State((self.taps - 1) * channels + heads * self.key_dim * self.value_dim)

    def most_ranks(self) -> tuple[int, str]:
        return self.heads, "heads in a recurrent layer"

    def _own_heads(self, shard: Shard) -> tuple[range, range]:
        grouping = _Grouping(self.heads, self.key_heads)
        return shard.kv_heads(grouping), shard.query_heads(grouping)

    def _outputs_by_rank(self, shard: Shard) -> list[range]:
        return [_columns(self._own_heads(each)[1], self.value_dim) for each in shard.everyone()]

    def _inner(self, name: str) -> str:
        return self.module(f"{self.mixer}.{name}")

    def _load_per_head(self, loader: Loader, name: str) -> Vector:
        _, own = self._own_heads(loader.shard)
        return loader.vector(self._inner(name), (self.heads,), lambda saved: saved[own.start : own.stop])

    def _load_recurrence(
        self,
        loader: Loader,
        channels: Sequence[range],
        conv_bias: bool = False,
        skip: Vector | None = None,
        norm: GroupNorm | None = None,
    ) -> Recurrence:
        """`channels` are this rank's queries, keys and values, as the saved convolution counts them."""
        total = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim
        key_heads, heads = self._own_heads(loader.shard)

        def own(saved: torch.Tensor) -> torch.Tensor:
            return torch.cat([saved[each.start : each.stop] for each in channels])

        return Recurrence(
            convolution=Convolution(
                cache=loader.cache_place(),
                weights=loader.vector(self._inner("conv1d.weight"), (total, 1, self.taps), lambda w: own(w)[:, 0].T),
                bias=loader.vector(self._inner("conv1d.bias"), (total,), own) if conv_bias else None,
            ),
            heads=len(heads),
            key_heads=len(key_heads),
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            log_decay_rates=self._load_per_head(loader, "A_log"),
            step_bias=self._load_per_head(loader, "dt_bias"),
            skip=skip,
            norm=norm,
        )

    def _load_group_norm(self, loader: Loader, width: int, size: int) -> GroupNorm:
        """Its weights are as saved, even where the model's other norms add an offset."""
        weight = loader.vector(self._inner("norm.weight"), (width,), lambda saved: saved)
        return GroupNorm(weight, size, loader.model.norm_epsilon)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_Recurrent):
    mixer: str = "linear_attn"
    interleaved: bool = False  # two projections, each ordered by key head, in place of four

    def linears(self, hidden_size: int) -> list[Linear]:
        """The inputs' modules, and the output."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        sizes = {"qkv": 2 * keys + values, "z": values, "a": self.heads, "b": self.heads}
        if self.interleaved:
            sizes = {"qkvz": 2 * keys + 2 * values, "ba": 2 * self.heads}
        inputs = [Linear.whole(self._inner(f"in_proj_{name}"), size, hidden_size) for name, size in sizes.items()]
        return [*inputs, Linear.whole(self._inner("out_proj"), hidden_size, values)]

    def load(self, loader: Loader) -> LoadedBlock:
        *inputs, out = self.linears(loader.model.hidden_size)
        (key_heads, heads), keys = self._own_heads(loader.shard), self.key_heads * self.key_dim
        channels = [_columns(key_heads, self.key_dim, start) for start in (0, keys)]
        channels.append(_columns(heads, self.value_dim, 2 * keys))
        if self.interleaved:
            parts = self._deinterleaved(inputs[0], inputs[1], key_heads, heads)
        else:
            qkv, gates, steps, betas = inputs
            parts = [*map(qkv.with_outputs, channels), gates.with_outputs(_columns(heads, self.value_dim))]
            parts += steps.with_outputs(heads), betas.with_outputs(heads)
        norm, into = self.load_norm(loader, self.norm), loader.matrix(parts)
        head_norm = self._load_group_norm(loader, self.value_dim, self.value_dim)
        recurrence = self._load_recurrence(loader, channels, norm=head_norm)

        def recur(forward: ForwardPass, hidden: Rows) -> Rows:
            return forward.operations.recur(forward.operations.linear(hidden, into, norm=norm), recurrence)

        project = load_projection(loader, out, self._outputs_by_rank(loader.shard))
        return LoadedBlock(recur, self.load_output(loader, project))

    def _deinterleaved(self, qkvz: Linear, ba: Linear, key_heads: range, heads: range) -> list[Linear]:
        group, by_key_head = self.heads // self.key_heads, []
        sizes = self.key_dim, self.key_dim, group * self.value_dim, group * self.value_dim
        for key_head in key_heads:
            own = range(max(heads.start - key_head * group, 0), min(heads.stop - key_head * group, group))
            query, key, *wide = qkvz.split(*[sum(sizes)] * self.key_heads)[key_head].split(*sizes)
            betas, steps = ba.split(*[2 * group] * self.key_heads)[key_head].split(group, group)
            values, gates = (each.with_outputs(_columns(own, self.value_dim)) for each in wide)
            by_key_head.append((query, key, values, gates, steps.with_outputs(own), betas.with_outputs(own)))
        return [part for kind in zip(*by_key_head, strict=True) for part in kind]


@dataclass(frozen=True, kw_only=True)
class Mamba2(_Recurrent):
    """Its C, B and x are the queries, keys and values. So its groups are `key_heads`, and its state size `key_dim`."""

    mixer: str = "mixer"
    bias: bool = False
    conv_bias: bool = True

    def linears(self, hidden_size: int) -> list[Linear]:
        """The gates, x, B, C, the steps, and the output."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        sizes = values, values, keys, keys, self.heads
        into = Linear.whole(self._inner("in_proj"), sum(sizes), hidden_size, self.bias)
        return [*into.split(*sizes), Linear.whole(self._inner("out_proj"), hidden_size, values, self.bias)]

    def load(self, loader: Loader) -> LoadedBlock:
        shard, hidden_size, width = loader.shard, loader.model.hidden_size, self.heads * self.value_dim
        gates, values, keys, queries, steps, out = self.linears(hidden_size)
        key_heads, heads = self._own_heads(shard)
        parts = [each.with_outputs(_columns(key_heads, self.key_dim)) for each in (queries, keys)]
        parts += [each.with_outputs(_columns(heads, self.value_dim)) for each in (values, gates)]
        norm, into = self.load_norm(loader, self.norm), loader.matrix([*parts, steps.with_outputs(heads)])
        channels = [range(each.outputs.start - width, each.outputs.stop - width) for each in parts[:3]]
        recurrence = self._load_recurrence(loader, channels, self.conv_bias, skip=self._load_per_head(loader, "D"))
        group_norm = self._load_group_norm(loader, width, width // self.key_heads)
        matrix = loader.matrix([out.with_outputs(shard.part(hidden_size))])
        input_widths, output_widths = [len(each) for each in self._outputs_by_rank(shard)], shard.widths(hidden_size)

        def recur(forward: ForwardPass, hidden: Rows) -> Rows:
            return forward.operations.recur(forward.operations.linear(hidden, into, norm=norm), recurrence)

        def project(operations: Operations, inner: Rows, residual: Rows | None) -> Rows:
            if shard.ranks == 1:
                return operations.linear(operations.group_norm(inner, group_norm), matrix, residual=residual)
            normed = operations.group_norm(operations.all_gather(inner, input_widths), group_norm)  # it spans ranks
            return operations.all_gather(operations.linear(normed, matrix), output_widths, residual)

        return LoadedBlock(recur, self.load_output(loader, project))
