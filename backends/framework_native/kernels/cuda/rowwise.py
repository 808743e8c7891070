"""The fused kernels between matmuls. A program works on one row, so no row depends on the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from framework_native.kernels.cuda.batch import PagedBatch
from framework_native.kernels.cuda.weights import Norm
from framework_native.kernels.operations import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Attention

_ACTIVATION_BLOCK = 1024
_SWIGLU_ALPHA, _SWIGLU_LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def add_and_norm(rows: Tensor, delta: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns rows + delta in float32, and its norm in `dtype`."""
    total = rows if delta is None else torch.empty_like(rows)
    normed = torch.empty_like(rows, dtype=dtype)
    width = rows.shape[1]
    block = triton.next_power_of_2(width)
    _add_and_norm[len(rows),](
        rows,
        delta,
        total,
        normed,
        norm.weight,
        norm.bias,
        norm.epsilon,
        norm.centered,
        width,
        block,
        num_warps=min(16, max(1, block // 256)),
    )
    return total, normed


@triton.jit
def _add_and_norm(
    rows: tl.tensor,
    delta: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.float32,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(rows + places, mask=inside, other=0.0)
    if delta is not None:
        row += tl.load(delta + places, mask=inside, other=0.0).to(tl.float32)
        tl.store(total + places, row, mask=inside)
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon) * tl.load(weight + columns, mask=inside, other=0.0)
    if bias is not None:
        row += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(normed + places, row, mask=inside)


def activate(rows: Tensor, activation: Activation, gated: bool) -> Tensor:
    width = rows.shape[1] // (1 + gated)
    output = rows.new_empty(len(rows), width)
    _activate[len(rows), triton.cdiv(width, _ACTIVATION_BLOCK)](
        rows, output, activation, gated, width, _ACTIVATION_BLOCK
    )
    return output


@triton.jit
def _activate(
    rows: tl.tensor,
    output: tl.tensor,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    inputs = rows + row * (2 * WIDTH if GATED else WIDTH) + columns
    value = activated(tl.load(inputs, mask=inside, other=0.0).to(tl.float32), KIND)
    if GATED:
        value *= gated_factor(tl.load(inputs + WIDTH, mask=inside, other=0.0).to(tl.float32), KIND)
    tl.store(output + row * WIDTH + columns, value, mask=inside)


@triton.jit
def activated(value: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """No multiplication here feeds an addition, so it gives the same bits in every kernel."""
    if KIND == "silu":
        value *= tl.sigmoid(value)
    elif KIND == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        value *= tl.sigmoid(1.5957691216057308 * tl.fma(0.044715 * value * value, value, value))
    elif KIND == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif KIND == "relu2":
        value = tl.where(value < 0, 0.0, value * value)
    elif KIND == "gelu":
        value *= tl.fma(tl.erf(0.7071067811865476 * value), 0.5, 0.5)
    elif KIND == "clamped_swiglu":
        value = tl.where(value > _SWIGLU_LIMIT, _SWIGLU_LIMIT, value)
        value *= tl.sigmoid(value * _SWIGLU_ALPHA)
    else:
        tl.static_assert(KIND == "none")
    return value


@triton.jit
def gated_factor(up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """What the activated gate multiplies."""
    if KIND == "clamped_swiglu":
        up = tl.where(up > _SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.where(up < -_SWIGLU_LIMIT, -_SWIGLU_LIMIT, up)) + 1
    return up


def rotate_and_cache(
    qkv: Tensor, angles: Tensor | None, attention: Attention, batch: PagedBatch, keys: Tensor, values: Tensor
) -> Tensor:
    """Norms and rotates, writes to `keys` and `values`, and returns the queries. All are [row or slot, head, size]."""
    _, kv_heads, head_dim = keys.shape
    norms: list[Norm] = [norm for norm in (attention.query_norm, attention.key_norm) if norm is not None]
    if any(norm.centered or norm.bias is not None or norm.epsilon != norms[0].epsilon for norm in norms):
        raise NotImplementedError("on a GPU, queries and keys take only RMSNorm, with one epsilon")
    queries = qkv.new_empty(len(qkv), attention.query_heads, head_dim)
    group = attention.query_heads // kv_heads
    _rotate_and_cache[len(qkv), kv_heads](
        qkv,
        angles,
        attention.query_norm and attention.query_norm.weight,
        attention.key_norm and attention.key_norm.weight,
        norms[0].epsilon if norms else 0.0,
        batch.slots,
        queries,
        keys,
        values,
        kv_heads,
        group,
        head_dim,
        head_dim if angles is None else angles.shape[1],
        max(2, triton.next_power_of_2(group)),  # a lone head, as a rank may hold, would be summed in another order
        triton.next_power_of_2(head_dim),
        qkv.shape[1] > attention.query_heads * head_dim,
        num_warps=1,
    )
    return queries


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    epsilon: tl.float32,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + row * (GROUP + 2 * WRITES) * KV_HEADS * SIZE
    members, columns = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]

    heads, inside = kv_head * GROUP + members, (members < GROUP) & (columns < SIZE)
    query = _normed_and_rotated(source + heads * SIZE, columns, inside, query_norm, epsilon, angles, row, SIZE, TURNING)
    query = tl.where(fits(query, queries), query, float("nan"))  # infinite scores can softmax to a finite result
    tl.store(queries + (row * GROUP * KV_HEADS + heads) * SIZE + columns, query, mask=inside)

    if WRITES:
        slot = tl.load(slots + row).to(tl.int64)
        written = (columns < SIZE) & (slot >= 0)
        source += (GROUP * KV_HEADS + kv_head) * SIZE
        key = _normed_and_rotated(source, columns, written, key_norm, epsilon, angles, row, SIZE, TURNING)
        value = tl.load(source + KV_HEADS * SIZE + columns, mask=written, other=0.0).to(tl.float32)
        # Attention multiplies the values that it masks by zero, so a NaN or an overflow among them would reach
        # earlier tokens, whose blocks other requests share. A NaN key fails just the tokens that see it.
        sound = fits(key, keys) & fits(value, values)
        key, value = tl.where(sound, key, float("nan")), tl.where(sound, value, 0.0)
        places = (slot * KV_HEADS + kv_head) * SIZE + columns
        tl.store(keys + places, key, mask=written)
        tl.store(values + places, value, mask=written)


@triton.jit
def fits(values: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Whether each is still finite once it is stored."""
    return tl.abs(values.to(target.dtype.element_ty).to(tl.float32)) < float("inf")


@triton.jit
def _normed_and_rotated(
    heads: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    row: tl.tensor,
    SIZE: tl.constexpr,
    TURNING: tl.constexpr,
) -> tl.tensor:
    own = tl.load(heads + columns, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1, keep_dims=True) / SIZE + epsilon)
        own = own * scale * tl.load(norm + columns, mask=columns < SIZE, other=0.0)
    if angles is not None:
        partners, pairs = (columns + TURNING // 2) % TURNING, columns % (TURNING // 2)
        partner = tl.load(heads + partners, mask=inside, other=0.0).to(tl.float32)
        if norm is not None:
            partner = partner * scale * tl.load(norm + partners)
        cosine, sine = tl.load(angles + row * TURNING + pairs), tl.load(angles + row * TURNING + TURNING // 2 + pairs)
        turned = own * cosine + tl.where(columns < TURNING // 2, -partner, partner) * sine
        own = turned if TURNING == SIZE else tl.where(columns < TURNING, turned, own)
    return own
