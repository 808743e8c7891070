"""Fills the cache of latent attention, and assembles its queries."""

import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import PagedBatch
from framework_native.kernels.cuda.rowwise import fits


def write_latent(
    absorbed: Tensor,
    rotary: Tensor,
    latents: Tensor,
    angles: Tensor,
    interleaved: bool,
    batch: PagedBatch,
    keys: Tensor,
    block_size: int,
) -> Tensor:
    """Returns the queries, [row, head, size]."""
    turning, width = angles.shape[1], latents.shape[1]
    heads = rotary.shape[1] // turning
    queries = latents.new_empty(len(latents), heads, width)
    _write_latent[len(latents), heads + 1](
        absorbed,
        rotary,
        latents,
        angles,
        batch.slots,
        queries,
        keys,
        HEADS=heads,
        LATENT=width - turning,
        TURNING=turning,
        INTERLEAVED=interleaved,
        BLOCK_SIZE=block_size,
        LATENT_BLOCK=triton.next_power_of_2(width - turning),
        TURNING_BLOCK=triton.next_power_of_2(turning),
        num_warps=1,
    )
    return queries


@triton.jit
def _write_latent(
    absorbed: tl.tensor,
    rotary: tl.tensor,
    latents: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    TURNING: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LATENT_BLOCK: tl.constexpr,
    TURNING_BLOCK: tl.constexpr,
) -> None:
    """A program for each head's query, and a last one for the key."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row).to(tl.int64)
    if head < HEADS:
        still_from, turning_from = absorbed + (row * HEADS + head) * LATENT, rotary + (row * HEADS + head) * TURNING
        target = queries + (row * HEADS + head) * (LATENT + TURNING)
    else:
        still_from = latents + row * (LATENT + TURNING)
        turning_from = still_from + LATENT
        target = keys + (slot + slot % BLOCK_SIZE) * ((LATENT + TURNING) // 2)
    written = (head < HEADS) | (slot >= 0)

    columns, own = tl.arange(0, LATENT_BLOCK), tl.arange(0, TURNING_BLOCK)
    still = tl.load(still_from + columns, mask=columns < LATENT, other=0.0).to(tl.float32)
    pairs = own % (TURNING // 2)
    low_from = turning_from + (2 * pairs if INTERLEAVED else pairs)
    low, high = (
        tl.load(low_from).to(tl.float32),
        tl.load(low_from + (1 if INTERLEAVED else TURNING // 2)).to(tl.float32),
    )
    cosine, sine = tl.load(angles + row * TURNING + pairs), tl.load(angles + row * TURNING + TURNING // 2 + pairs)
    turned = tl.where(own < TURNING // 2, low * cosine - high * sine, high * cosine + low * sine)

    # As with keys and values: the latent is also the value, so what overflows shows as a NaN in the rotary part alone.
    is_finite = fits(still, keys)
    sound = fits(turned, keys) & (tl.min(is_finite.to(tl.int32)) == 1)
    tl.store(target + columns, tl.where(is_finite, still, 0.0), mask=written & (columns < LATENT))
    tl.store(target + LATENT + own, tl.where(sound, turned, float("nan")), mask=written & (own < TURNING))
