"""Gated DeltaNet and Mamba-2. The scan goes token by token with its state in registers, so no chunking shows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import StateBatch
from framework_native.kernels.cuda.short_conv import silu_conv
from framework_native.kernels.operations import GroupNorm, Recurrence

_STATE_ROWS = 8  # of a head's [value, key] matrix, for each program
_GATE_BLOCK = 1024


def recur(rows: Tensor, recurrence: Recurrence, batch: StateBatch, states: Tensor, stride: int) -> Tensor:
    """`stride` is how many floats apart the states of neighbouring block numbers are.

    Mamba-2's result stays in float32, since it is yet to be normed.
    """
    layout, channels, heads = batch.layout, recurrence.channels, recurrence.heads
    convolved = silu_conv(rows, channels, recurrence.convolution, batch, states, stride)
    output = convolved.new_empty(len(rows), heads * recurrence.value_dim)
    decodes = layout.first_prefill_row if layout.prefills else len(rows)
    _scan[decodes + len(layout.prefills), heads, triton.cdiv(recurrence.value_dim, _STATE_ROWS)](
        convolved,
        rows,
        output,
        recurrence.log_decay_rates,
        recurrence.step_bias,
        recurrence.skip,
        states,
        batch.prefill_starts,
        batch.sources,
        batch.targets,
        decodes,
        stride,
        len(recurrence.convolution.weights) - channels,
        rows.shape[1],
        recurrence.key_heads,
        heads,
        recurrence.key_dim,
        recurrence.value_dim,
        triton.next_power_of_2(recurrence.key_dim),
        _STATE_ROWS,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return output if recurrence.norm is None else group_norm(output, recurrence.norm, rows.dtype, rows, channels)


@triton.jit(do_not_specialize=["decodes"])
def _scan(
    convolved: tl.tensor,
    rows: tl.tensor,
    output: tl.tensor,
    log_decay_rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    states: tl.tensor,
    prefill_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    decodes: tl.tensor,
    STRIDE: tl.constexpr,
    CONV_STATE: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    is_prefill = chunk >= decodes
    first = tl.load(prefill_starts + chunk - decodes, mask=is_prefill, other=chunk)
    end = tl.load(prefill_starts + chunk - decodes + 1, mask=is_prefill, other=chunk + 1)
    dims, columns = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK), tl.arange(0, KEY_BLOCK)[None, :]
    own, in_value, in_key = head * VALUE_DIM + dims, dims < VALUE_DIM, columns < KEY_DIM
    places, inside = states + CONV_STATE + own[:, None] * KEY_DIM + columns, in_value[:, None] & in_key
    source = tl.load(sources + first).to(tl.int64)
    state = tl.load(places + source * STRIDE, mask=inside & (source >= 0), other=0.0)
    decay_rate, bias = tl.exp(tl.load(log_decay_rates + head)), tl.load(step_bias + head)
    keys, values = KEY_HEADS * KEY_DIM, HEADS * VALUE_DIM

    row = first.to(tl.int64)
    while row < end:
        mixed, gates = convolved + row * (2 * keys + values), rows + row * WIDTH + 2 * keys + values
        queries = mixed + head // (HEADS // KEY_HEADS) * KEY_DIM + columns
        query, key = tl.load(queries, mask=in_key, other=0.0), tl.load(queries + keys, mask=in_key, other=0.0)
        value = tl.load(mixed + 2 * keys + own, mask=in_value, other=0.0)
        step = _softplus(tl.load(gates + values + head).to(tl.float32) + bias)
        state *= tl.exp(-decay_rate * step)
        if skip is None:
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + 1e-6)
            beta = tl.sigmoid(tl.load(gates + values + HEADS + head).to(tl.float32))
            change = (value - tl.sum(state * key, 1)) * beta
        else:
            change = value * step
        state = tl.fma(change[:, None], key, state)
        result = tl.sum(state * query, 1)
        if skip is not None:
            gate = tl.load(gates + own, mask=in_value, other=0.0).to(tl.float32)
            result = (result + value * tl.load(skip + head)) * (gate * tl.sigmoid(gate))
        tl.store(output + row * values + own, result, mask=in_value)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(places + target * STRIDE, state, mask=inside)
        row += 1


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    """1 + small loses the digits of a small step, which a long memory rests on, so there a series takes over."""
    small = tl.exp(-tl.abs(value))
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3 - small * 0.25)))
    return tl.where(value < 0, 0.0, value) + tl.where(small < 0.03, series, tl.log(1.0 + small))


def group_norm(
    rows: Tensor, norm: GroupNorm, dtype: torch.dtype, gates: Tensor | None = None, first_gate: int = 0
) -> Tensor:
    """With `gates`, the result is multiplied by the SiLU of their columns from `first_gate` on."""
    output, block = torch.empty_like(rows, dtype=dtype), triton.next_power_of_2(norm.size)
    _group_norm[len(rows), rows.shape[1] // norm.size](
        rows,
        output,
        norm.weight,
        gates,
        norm.epsilon,
        rows.shape[1],
        norm.size,
        len(norm.weight) // norm.size,
        0 if gates is None else gates.shape[1],
        first_gate,
        block,
        num_warps=min(16, max(1, block // 256)),
    )
    return output


@triton.jit
def _group_norm(
    rows: tl.tensor,
    output: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    epsilon: tl.float32,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    WEIGHT_GROUPS: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    FIRST_GATE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, group, within = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    columns, inside = group * SIZE + within, within < SIZE
    own = tl.load(rows + row * WIDTH + columns, mask=inside, other=0.0)
    own *= tl.rsqrt(tl.sum(own * own) / SIZE + epsilon)
    own *= tl.load(weight + group % WEIGHT_GROUPS * SIZE + within, mask=inside, other=0.0)
    if gates is not None:
        gate = tl.load(gates + row * GATES_WIDTH + FIRST_GATE + columns, mask=inside, other=0.0).to(tl.float32)
        own *= gate * tl.sigmoid(gate)
    tl.store(output + row * WIDTH + columns, own, mask=inside)


def sigmoid_gate(rows: Tensor, gates: Tensor) -> Tensor:
    output, width = torch.empty_like(rows), rows.shape[1]
    _sigmoid_gate[len(rows), triton.cdiv(width, _GATE_BLOCK)](rows, gates, output, width, gates.shape[1], _GATE_BLOCK)
    return output


@triton.jit
def _sigmoid_gate(
    rows: tl.tensor, gates: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, GATES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gates + row * GATES + columns % GATES, mask=inside, other=0.0).to(tl.float32)
    value = tl.load(rows + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, value * tl.sigmoid(gate), mask=inside)
