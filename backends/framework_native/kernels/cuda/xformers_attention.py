"""Attention through xformers: split-K straight from the blocks in decode, and FlashAttention in prefill."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from xformers.ops import fmha
from xformers.ops.fmha import attn_bias

from framework_native.kernels.cuda.attention import Attend
from framework_native.kernels.cuda.batch import PagedBatch, Prefill
from framework_native.kernels.operations import Attention

_WANTED_PROGRAMS = 2048  # each has two warps, and it takes about this many to keep an H100 reading
_MOST_SPLITS = 64
_FEWEST_KEYS_IN_SPLIT = 128
_ALL_KEYS = 1 << 30
_GATHERED_AT_ONCE = 32


@functools.cache
def _without_library_check(operator: Any) -> Any:
    """xformers refuses everything if its library cannot load, as beside CUDA 13. These operators never call it."""

    def not_supported_reasons(cls: Any, inputs: Any) -> list[str]:
        return [reason for reason in operator.not_supported_reasons(inputs) if "build with CUDA" not in reason]

    return type(operator.__name__, (operator,), {"not_supported_reasons": classmethod(not_supported_reasons)})


class _SplitKKernel:
    """Keeps from the kernel the constants that it would be compiled anew for, and that a paged batch does not need."""

    def __init__(self, keys_in_split: int) -> None:
        self._kernel = fmha.triton_splitk.FwOp.get_kernel()
        # The number of splits serves only to round the last one up to whole tiles, and these are whole already.
        unused = dict.fromkeys(("Z", "N_CTX_K", "kv_cache_blocks_per_row", "NUM_PROGRAMS_DIM2_CONST"), 0)
        self._constants = unused | {"BLOCK_N_PER_SPLIT": keys_in_split}

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda **arguments: self._kernel[grid](**arguments | self._constants)


@functools.cache
def _split_k(splits: int, keys_in_split: int, block_size: int) -> Any:
    """xformers' operator, with our reduction. Its own takes a row whose splits are NaN or empty for zeros."""
    operator = fmha.triton_splitk.FwOp.get_operator(splits, block_n=min(64, block_size & -block_size))
    apply, kernel = operator.apply.__func__, _SplitKKernel(keys_in_split)
    # A copy of the function, so that xformers stays as it is for anything else in the process.
    apply = types.FunctionType(apply.__code__, apply.__globals__ | {"merge_attentions": _reduce_splits})
    return type(
        operator.__name__, (operator,), {"apply": classmethod(apply), "get_kernel": staticmethod(lambda: kernel)}
    )


def _reduce_splits(output: Tensor, _lse: None, partials: Tensor, log_masses: Tensor) -> None:
    """`partials` is [row, KV head, head in its group, split, 1, size], and `log_masses` lacks the last of these."""
    rows, kv_heads, group, splits, _, size = partials.shape
    strides = *partials.stride()[1:4], *log_masses.stride()[1:4]
    _reduce[rows * kv_heads, group](output, partials, log_masses, splits, *strides, size, _MOST_SPLITS)


def _forward(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, scale: float, operator: Any) -> Tensor:
    """The operator is always named: xformers' own choice finds none for a paged batch of more than 32."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))[None]
    shared = (each[None, :, :, None].expand(-1, -1, -1, grouped.shape[3], -1) for each in (keys, values))
    output: Tensor = fmha.memory_efficient_attention_forward(
        grouped, *shared, mask, scale=scale, op=_without_library_check(operator)
    )
    return output.reshape(queries.shape)


class XformersAttention:
    name = "xformers"

    def __init__(self, block_size: int, capacity: int, width: int, device: torch.device, dtype: torch.dtype) -> None:
        """torch's FlashAttention reads no blocks, so up to `capacity` keys and values are gathered for it at a time.

        `width` is the most values that a token's keys have in any layer.
        """
        self._block_size = block_size
        self._gathered = torch.empty(2, capacity, width, dtype=dtype, device=device)

    def for_step(self, batch: PagedBatch) -> Attend:
        return _GroupAttention(batch, self._block_size, *self._gathered).attend


class _Group(NamedTuple):
    """Consecutive chunks whose keys are gathered together."""

    first: int
    rows: slice
    mask: Any


class _GroupAttention:
    """For one cache group, in one step."""

    def __init__(self, batch: PagedBatch, block_size: int, gathered_keys: Tensor, gathered_values: Tensor) -> None:
        self._batch = batch
        self._block_size = block_size
        self._gathered = gathered_keys, gathered_values
        self._paged_masks: dict[int | None, Any] = {}  # by window
        self._groups: dict[int | None, list[_Group]] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        layout = self._batch.layout
        if (groups := self._groups.get(attention.window)) is None:
            groups = self._groups[attention.window] = list(self._group_prefills(attention.window))
        parts = [self._attend_prefills(queries, keys, values, attention, group) for group in groups]
        if layout.decodes:
            decodes = self._attend_decodes(queries[: layout.decodes], keys, values, attention)
            if not parts:
                return decodes
            # The padding at the end takes its rows from the decodes' own.
            parts = [decodes[: layout.first_prefill_row], *parts, decodes[groups[-1].rows.stop :]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _attend_decodes(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        if attention.window not in self._paged_masks:
            self._paged_masks[attention.window] = self._paged_mask(attention.window)
        width = self._batch.layout.decode_width * self._block_size
        wanted = max(1, min(_MOST_SPLITS, _WANTED_PROGRAMS // (len(queries) * keys.shape[1])))
        keys_in_split = max(_FEWEST_KEYS_IN_SPLIT, triton.next_power_of_2(triton.cdiv(width, wanted)))
        splits = triton.cdiv(width, keys_in_split)
        operator = _split_k(splits, keys_in_split if splits > 1 else _ALL_KEYS, self._block_size)
        return _forward(queries, keys, values, self._paged_masks[attention.window], attention.scale, operator)

    def _paged_mask(self, window: int | None) -> Any:
        """Built around the batch's own tensors, which is all that the kernel reads, so a graph sees each new step.

        xformers has no paged mask for windows, but this one takes a start for each sequence.
        """
        decodes, count = self._batch.decodes, self._batch.layout.decodes
        width = self._batch.layout.decode_width * self._block_size
        return attn_bias.PagedBlockDiagonalGappyKeysMask(
            q_seqinfo=attn_bias._SeqLenInfo(decodes.starts, 1, 1, list(range(count + 1))),
            k_seqinfo=attn_bias._GappySeqInfo(
                seqstart=(decodes.lengths - (window or width)).clamp_(min=0),
                seqlen=decodes.lengths,  # in a paged mask, where each sequence ends
                max_seqlen=width,
                min_seqlen=0,
                seqstart_py=[0] * (count + 1),
                seqlen_py=[width] * count,
            ),
            block_tables=decodes.tables,
            page_size=self._block_size,
        )

    def _group_prefills(self, window: int | None) -> Iterator[_Group]:
        """Keys behind the window are left out: their blocks may have gone to another sequence."""
        groups: list[list[Prefill]] = []
        room = 0
        for prefill in self._batch.layout.prefills:
            if window is not None:
                prefill = prefill._replace(length=min(prefill.length, prefill.tokens + window - 1))
            if prefill.length > room:
                groups.append([])
                room = len(self._gathered[0])
            groups[-1].append(prefill)
            room -= prefill.length
        first, row = 0, self._batch.layout.first_prefill_row
        for prefills in groups:
            tokens, lengths = [prefill.tokens for prefill in prefills], [prefill.length for prefill in prefills]
            mask = attn_bias.BlockDiagonalMask.from_seqlens(tokens, lengths, device=self._gathered[0].device)
            yield _Group(first, slice(row, row + sum(tokens)), mask)
            first, row = first + len(prefills), row + sum(tokens)

    def _attend_prefills(
        self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention, group: _Group
    ) -> Tensor:
        lengths, tables = group.mask.k_seqinfo, self._batch.prefills.tables
        _, kv_heads, size = keys.shape
        count = lengths.seqstart_py[-1]
        gathered_keys, gathered_values = (
            each.view(-1)[: count * kv_heads * size].view(count, kv_heads, size) for each in self._gathered
        )
        _gather[triton.cdiv(lengths.max_seqlen, _GATHERED_AT_ONCE), kv_heads, len(lengths.seqstart_py) - 1](
            keys,
            values,
            gathered_keys,
            gathered_values,
            lengths.seqstart,
            self._batch.prefills.lengths,
            tables,
            tables.shape[1],
            group.first,
            self._block_size,
            kv_heads,
            size,
            _GATHERED_AT_ONCE,
        )
        if attention.window is None:
            mask = group.mask.make_causal_from_bottomright()
        else:
            mask = group.mask.make_local_attention_from_bottomright(attention.window)
        return _forward(queries[group.rows], gathered_keys, gathered_values, mask, attention.scale, fmha.flash.FwOp)


@triton.jit(do_not_specialize=["splits", "mass_kv_stride"])
def _reduce(
    output: tl.tensor,
    partials: tl.tensor,
    log_masses: tl.tensor,
    splits: tl.tensor,
    kv_stride: tl.tensor,
    head_stride: tl.tensor,
    split_stride: tl.tensor,
    mass_kv_stride: tl.tensor,
    mass_head_stride: tl.tensor,
    mass_split_stride: tl.tensor,
    SIZE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    kv_head, head = tl.program_id(0).to(tl.int64), tl.program_id(1)  # KV heads are counted over all rows
    each, columns = tl.arange(0, MOST_SPLITS)[:, None], tl.arange(0, SIZE)
    log_masses += kv_head * mass_kv_stride + head * mass_head_stride + each * mass_split_stride
    partials += kv_head * kv_stride + head * head_stride + each * split_stride + columns[None, :]
    log_mass = tl.load(log_masses, mask=each < splits, other=float("-inf")).to(tl.float32)
    weights = tl.exp(log_mass - tl.max(log_mass))
    sums = tl.sum(weights * tl.load(partials, mask=each < splits, other=0.0), axis=0)
    tl.store(output + (kv_head * tl.num_programs(1) + head) * SIZE + columns, sums / tl.sum(weights))


@triton.jit(do_not_specialize=["table_width", "first_chunk"])
def _gather(
    keys: tl.tensor,
    values: tl.tensor,
    gathered_keys: tl.tensor,
    gathered_values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    table_width: tl.tensor,
    first_chunk: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    kv_head, chunk, columns = tl.program_id(1), tl.program_id(2), tl.arange(0, SIZE)[None, :]
    start = tl.load(starts + chunk)
    count = tl.load(starts + chunk + 1) - start  # the sequence's last ones
    positions, inside = tl.load(lengths + first_chunk + chunk) - count + places, places < count
    table = tables + (first_chunk + chunk).to(tl.int64) * table_width
    blocks = tl.load(table + positions // BLOCK_SIZE, mask=inside, other=0).to(tl.int64)
    source = ((blocks * BLOCK_SIZE + positions % BLOCK_SIZE) * KV_HEADS + kv_head) * SIZE + columns
    target = ((start + places).to(tl.int64) * KV_HEADS + kv_head) * SIZE + columns
    tl.store(gathered_keys + target, tl.load(keys + source, mask=inside), mask=inside)
    tl.store(gathered_values + target, tl.load(values + source, mask=inside), mask=inside)
