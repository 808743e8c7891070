"""Causal convolutions. A program works on one row, and finds the earlier inputs in the rows or in a state."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import StateBatch
from framework_native.kernels.operations import Convolution

_BLOCK = 512
# A chunk's last row may overwrite the state that its first rows read, so such writes wait for a second launch.
_EVERYTHING, _ALL_BUT_OVERWRITES, _OVERWRITES = map(tl.constexpr, range(3))


def short_conv(rows: Tensor, convolution: Convolution, batch: StateBatch, states: Tensor, stride: int) -> Tensor:
    """`stride` is how many floats apart the states of neighbouring block numbers are."""
    return _convolve(rows, rows.new_empty(len(rows), rows.shape[1] // 3), True, convolution, batch, states, stride)


def silu_conv(
    rows: Tensor, channels: int, convolution: Convolution, batch: StateBatch, states: Tensor, stride: int
) -> Tensor:
    """SiLU of the convolution of the first `channels` columns, in float32."""
    output = rows.new_empty(len(rows), channels, dtype=torch.float32)
    return _convolve(rows, output, False, convolution, batch, states, stride)


def _convolve(
    rows: Tensor, output: Tensor, gated: bool, convolution: Convolution, batch: StateBatch, states: Tensor, stride: int
) -> Tensor:
    channels = output.shape[1]
    for phase in (_ALL_BUT_OVERWRITES, _OVERWRITES) if batch.layout.prefills else (_EVERYTHING,):
        _short_conv[len(rows), triton.cdiv(channels, _BLOCK)](
            rows,
            output,
            convolution.weights,
            convolution.bias,
            states,
            batch.offsets,
            batch.sources,
            batch.targets,
            phase.value,
            stride,
            gated,
            rows.shape[1],
            channels,
            len(convolution.weights) // channels,
            _BLOCK,
        )
    return output


@triton.jit(do_not_specialize=["phase"])
def _short_conv(
    rows: tl.tensor,
    output: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    offsets: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    phase: tl.tensor,
    STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, target = tl.load(sources + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
    overwrites = (target >= 0) & (target == source)
    if (phase == _OVERWRITES) & (overwrites == 0):
        return
    saves = (target >= 0) & ((phase != _ALL_BUT_OVERWRITES) | (overwrites == 0))
    offset, inside = tl.load(offsets + row), columns < CHANNELS

    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(TAPS):
        in_chunk = offset + tap >= TAPS - 1
        earlier = rows + (row + tap - (TAPS - 1)) * WIDTH + columns
        fresh = tl.load(earlier, mask=inside & in_chunk, other=0.0).to(tl.float32)
        if GATED:
            fresh *= tl.load(earlier + 2 * CHANNELS, mask=inside & in_chunk, other=0.0).to(tl.float32)
        held = states + source * STRIDE + (offset + tap) * CHANNELS + columns
        value = tl.where(in_chunk, fresh, tl.load(held, mask=inside & (in_chunk == 0) & (source >= 0), other=0.0))
        total = tl.fma(value, tl.load(weights + tap * CHANNELS + columns, mask=inside, other=0.0), total)
        if tap > 0:
            tl.debug_barrier()  # every thread has read what this replaces
            tl.store(states + target * STRIDE + (tap - 1) * CHANNELS + columns, value, mask=inside & saves)
    if bias is not None:
        total += tl.load(bias + columns, mask=inside, other=0.0)
    if GATED:
        gate = tl.load(rows + row * WIDTH + CHANNELS + columns, mask=inside, other=0.0).to(tl.float32)
    else:
        gate = tl.sigmoid(total)
    tl.store(output + row * CHANNELS + columns, gate * total, mask=inside)
