"""Records a model's calls as a program for the compiled kernels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from framework_native.kernels import _cpu
from framework_native.kernels.operations import Activation, Attention, Convolution, GroupNorm, Mixture, Recurrence, Rope
from framework_native.parallel import collectives


@dataclass(frozen=True, eq=False)
class Value:
    """Rows that will exist when the program runs."""

    width: int
    selected: bool = False


class Recorder:
    def __init__(self, runtime: _cpu.Runtime, caches: Sequence[Any]) -> None:
        self._runtime = runtime
        self._caches = caches  # a KvCache or a StateCache for each group
        self._calls: list[tuple[Callable[..., None], Value, tuple[Any, ...]]] = []

    def embed(
        self,
        tokens: _cpu.Matrix,
        positions: _cpu.Matrix | None,
        first_token: int | None = None,
        scale: float = 1.0,
        stand_in: int | None = None,
    ) -> Value:
        return self._record(_cpu.Program.embed, Value(tokens.inputs), tokens, positions, first_token, scale, stand_in)

    def add_embedded(self, rows: Value, level: int) -> Value:
        return self._record(_cpu.Program.add_embedded, rows, level)

    def angles(self, rope: Rope) -> Value:
        output = Value(2 * len(rope.frequencies))
        return self._record(_cpu.Program.angles, output, rope.frequencies, rope.scale, rope.axes)

    def linear(
        self,
        rows: Value,
        matrix: _cpu.Matrix,
        *,
        norm: _cpu.Norm | None = None,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        output = Value(matrix.outputs, rows.selected)
        return self._record(_cpu.Program.linear, output, rows, matrix, norm, _cpu.Activation[activation], residual)

    def norm(self, rows: Value, norm: _cpu.Norm, residual: Value | None = None) -> Value:
        return self._record(_cpu.Program.normalise, Value(rows.width, rows.selected), rows, norm, residual)

    def write_kv(self, qkv: Value, angles: Value | None, attention: Attention) -> Value:
        (group, layer), norms = attention.cache, (attention.query_norm, attention.key_norm)
        return self._record(
            _cpu.Program.write_kv, qkv, self._caches[group], layer, angles, attention.query_heads, *norms
        )

    def write_latent(
        self, absorbed: Value, rotary: Value, latents: Value, angles: Value, attention: Attention, interleaved: bool
    ) -> Value:
        (group, layer), output = attention.cache, Value(absorbed.width + rotary.width)
        inputs = absorbed, rotary, latents, angles
        return self._record(_cpu.Program.write_latent, output, self._caches[group], layer, *inputs, interleaved)

    def attend(self, queries: Value, attention: Attention) -> Value:
        cache = self._caches[attention.cache.group]
        return self._record(
            _cpu.Program.attend,
            Value(attention.query_heads * (attention.latent or cache.head_dim)),
            cache,
            attention.cache.layer,
            queries,
            attention.query_heads,
            attention.window or 0,
            attention.scale,
            attention.softcap or 0.0,
            attention.sinks,
            attention.latent,
            attention.bidirectional,
        )

    def short_conv(self, rows: Value, convolution: Convolution) -> Value:
        (group, layer), weights = convolution.cache, (convolution.weights, convolution.bias)
        return self._record(_cpu.Program.short_conv, Value(rows.width // 3), self._caches[group], layer, rows, *weights)

    def recur(self, rows: Value, recurrence: Recurrence) -> Value:
        convolution, norm = recurrence.convolution, recurrence.norm
        return self._record(
            _cpu.Program.recur,
            Value(recurrence.heads * recurrence.value_dim),
            self._caches[convolution.cache.group],
            convolution.cache.layer,
            rows,
            recurrence.key_heads,
            recurrence.key_dim,
            convolution.weights,
            convolution.bias,
            recurrence.log_decay_rates,
            recurrence.step_bias,
            recurrence.skip,
            *((None, 0.0) if norm is None else (norm.weight, norm.epsilon)),
        )

    def group_norm(self, rows: Value, norm: GroupNorm) -> Value:
        output = Value(rows.width, rows.selected)
        return self._record(_cpu.Program.group_norm, output, rows, norm.weight, norm.size, norm.epsilon)

    def gate(self, rows: Value, gates: Value) -> Value:
        return self._record(_cpu.Program.gate, Value(rows.width, rows.selected), rows, gates)

    def experts(self, rows: Value, mixture: Mixture, norm: _cpu.Norm | None, activation: Activation) -> Value:
        scores = self.linear(rows, mixture.router, norm=mixture.router_norm or norm)
        if mixture.latent is not None:
            rows, norm = self.linear(rows, mixture.latent, norm=norm), None
        return self._record(
            _cpu.Program.experts,
            Value(mixture.chosen * rows.width, rows.selected),
            rows,
            scores,
            norm,
            mixture.first,
            mixture.mlp_in,
            mixture.mlp_out,
            _cpu.Activation[activation],
            mixture.chosen,
            mixture.normalised,
            mixture.choice_bias,
            mixture.groups,
            mixture.chosen_groups,
            mixture.scale,
            mixture.expert_scales,
        )

    def linear_per_head(self, rows: Value, matrices: Sequence[_cpu.Matrix]) -> Value:
        output = Value(len(matrices) * matrices[0].outputs, rows.selected)
        return self._record(_cpu.Program.linear_per_head, output, rows, matrices)

    def position_scales(self, beta: float, period: int) -> Value:
        return self._record(_cpu.Program.position_scales, Value(1), beta, period)

    def scale(self, rows: Value, factor: _cpu.Vector, residual: Value | None = None) -> Value:
        return self._record(_cpu.Program.scale, Value(rows.width, rows.selected), rows, factor, residual)

    def multiply(self, rows: Value, factors: Value, first: int = 0) -> Value:
        return self._record(_cpu.Program.multiply, Value(rows.width, rows.selected), rows, factors, first)

    def norm_columns(self, rows: Value, norm: _cpu.Norm, first: int, count: int = 1) -> Value:
        return self._record(_cpu.Program.norm_columns, rows, norm, first, count)

    def columns(self, rows: Value, ranges: Sequence[range]) -> Value:
        output, bounds = Value(sum(map(len, ranges)), rows.selected), [(each.start, each.stop) for each in ranges]
        return self._record(_cpu.Program.columns, output, rows, bounds)

    def unselect(self, rows: Value) -> Value:
        return self._record(_cpu.Program.unselect, Value(rows.width), rows)

    def fold(self, rows: Value, count: int, residual: Value | None = None) -> Value:
        return self._record(_cpu.Program.fold, Value(rows.width // count, rows.selected), rows, residual)

    def cap(self, rows: Value, limit: float) -> Value:
        return self._record(_cpu.Program.cap, Value(rows.width, rows.selected), rows, limit)

    def select(self, rows: Value) -> Value:
        return self._record(_cpu.Program.select, Value(rows.width, selected=True), rows)

    def all_gather(self, rows: Value, widths: Sequence[int], residual: Value | None = None) -> Value:
        output = Value(sum(widths), rows.selected)
        return self._record(_exchange, output, rows, lambda part: collectives.all_gather(part, widths), residual)

    def all_reduce(self, rows: Value, residual: Value | None = None) -> Value:
        return self._record(_exchange, Value(rows.width, rows.selected), rows, collectives.all_reduce, residual)

    def build(self, result: Value, capacity: int, given: dict[Value, _cpu.Rows]) -> tuple[_cpu.Program, _cpu.Rows]:
        """Gives every value a buffer, reusing those of values no longer needed so that all layers share a few."""
        last_use = {
            argument: number
            for number, (_, _, arguments) in enumerate(self._calls)
            for argument in arguments
            if isinstance(argument, Value) and argument is not result and argument not in given
        }
        read_whole = {result} | {
            argument
            for method, _, arguments in self._calls
            for argument in arguments
            if isinstance(argument, Value) and method is not _cpu.Program.select
        }
        program, buffers = _cpu.Program(self._runtime), dict(given)
        spare: defaultdict[tuple[int, bool], list[_cpu.Rows]] = defaultdict(list)
        for number, (method, output, arguments) in enumerate(self._calls):
            if output not in buffers:  # otherwise the call works in place
                width, selected = kind = output.width, output.selected
                buffers[output] = spare[kind].pop() if spare[kind] else self._runtime.rows(capacity, width, selected)
            placed = [buffers[a] if isinstance(a, Value) else a for a in arguments]
            if method is _cpu.Program.attend:  # in the last layer, it can leave out the rows that no one reads
                placed.append(output not in read_whole)
            method(program, buffers[output], *placed)
            for value in {a for a in arguments if isinstance(a, Value) and last_use.get(a) == number}:
                spare[value.width, value.selected].append(buffers[value])
        return program, buffers[result]

    def _record(self, method: Callable[..., None], output: Value, *arguments: Any) -> Value:
        self._calls.append((method, output, arguments))
        return output


def _exchange(
    program: _cpu.Program,
    output: _cpu.Rows,
    rows: _cpu.Rows,
    collective: Callable[[torch.Tensor], torch.Tensor],
    residual: _cpu.Rows | None,
) -> None:
    """Makes the program call back into Python, where the other ranks can be reached."""
    target, source = torch.from_numpy(output.array()), torch.from_numpy(rows.array())
    addend = None if residual is None else torch.from_numpy(residual.array())

    def run(count: int) -> None:
        whole = collective(source[:count])
        target[:count] = whole if addend is None else whole + addend[:count]

    program.call(output, run)
