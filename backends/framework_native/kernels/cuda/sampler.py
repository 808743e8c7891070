"""Sampling on the GPU: the draws go up as one buffer of integers, and the tokens come back as another."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from framework.backend import Token
from framework.sampling import Draw, ruled_out, token_ranks
from framework_native.kernels.cuda import sampler_kernels as kernels
from framework_native.kernels.cuda.draws import pack_draws
from framework_native.kernels.cuda.gpu import Gpu, Ints

DRAWS_AT_ONCE = 256  # each takes a few rows of memory as wide as the vocabulary
_FILL_BLOCK = 1024


def fill_placeholders(ids: Tensor, drawn: Tensor | None) -> None:
    if drawn is not None:
        kernels.fill_placeholders[triton.cdiv(len(ids), _FILL_BLOCK),](
            ids, len(ids), drawn, drawn.shape[1], _FILL_BLOCK
        )


def sample(
    gpu: Gpu,
    logits_of: Callable[[slice], Tensor],
    draws: Sequence[Draw],
    drawn: Tensor | None,
    masks: list[Tensor] | None = None,
) -> Tensor:
    """A row for each draw: its token or -1, its logprob's bits, then the id and logprob of each top candidate.

    If any draw wants its token's rank, every row has one more column, which holds the rank or 0.
    The sampling masks of the draws that want them are appended to `masks`, as rows of bits.
    """
    packed = pack_draws(draws)
    buffer = gpu.upload(packed.buffer)
    if packed.has_history:
        fill_placeholders(buffer[packed.first_id :], drawn)
    has_ranks = packed.has_given and any(draw.wants_rank for draw in draws)
    results = buffer.new_empty(len(draws), 2 + 2 * packed.top + has_ranks)

    for first in range(0, len(draws), DRAWS_AT_ONCE):
        group = draws[first : first + DRAWS_AT_ONCE]
        logits = logits_of(slice(group[0].row, group[-1].row + 1))
        vocab = logits.shape[1]
        scores, scratch = logits.new_empty(len(group), vocab), buffer.new_empty(len(group), vocab)
        common = buffer, first, scores, scratch, results, results.shape[1]
        sizes = {"VOCAB": vocab, "BLOCK": min(4096, max(256, triton.next_power_of_2(vocab))), "num_warps": 16}
        kernels.adjust[len(group),](*common, logits, group[0].row, **sizes)
        if packed.is_steered:
            for index, draw in enumerate(group):
                if draw.process is not None:  # adjusted again, from its own scores
                    own = buffer, first + index, scores[index:], scratch[index:], results, results.shape[1]
                    kernels.adjust[1,](*own, draw.process(logits[draw.row - group[0].row]), draw.row, **sizes)
            _constrain(gpu, scores, group)
        kernels.choose[len(group),](*common, **sizes)
        if packed.has_cuts and masks is not None:
            masks += _mask_bits(gpu, scores, group)
        if packed.has_given:
            _put_given(gpu, results[first : first + len(group), 0], group)
        if packed.modes[first : first + len(group)].any():
            kernels.report[len(group),](*common, logits, group[0].row, **sizes)
        if has_ranks:
            results[first : first + len(group), -1] = _ranks(gpu, logits, group, scores)
    return results


def _constrain(gpu: Gpu, scores: Tensor, draws: Sequence[Draw]) -> None:
    if masks := {index: draw.allowed for index, draw in enumerate(draws) if draw.allowed is not None}:
        width = -(-scores.shape[1] // 32) * 4
        words = np.frombuffer(b"".join(mask[:width].ljust(width, b"\0") for mask in masks.values()), np.int32)
        uploaded = gpu.upload(np.concatenate([np.array([*masks], np.int32), words]))
        rows, bits = uploaded[: len(masks)], uploaded[len(masks) :].view(torch.uint8).view(len(masks), width)
        scores[rows] = scores[rows].masked_fill(ruled_out(bits, scores.shape[1]), -torch.inf)


def _mask_bits(gpu: Gpu, scores: Tensor, draws: Sequence[Draw]) -> list[Tensor]:
    if not (wanted := [index for index, draw in enumerate(draws) if draw.rules.sampling_mask]):
        return []
    kept = scores.index_select(0, gpu.upload(np.array(wanted, np.int32))) > -torch.inf
    bits = torch.nn.functional.pad(kept.view(torch.uint8), (0, -scores.shape[1] % 8)).view(len(wanted), -1, 8)
    return [(bits << torch.arange(8, dtype=torch.uint8, device=bits.device)).sum(2, dtype=torch.uint8)]


def with_masks(tokens: Sequence[Token | None], draws: Sequence[Draw], bits: Ints) -> list[Token | None]:
    """`bits` has a row for each draw that wants its mask."""
    masked = list(tokens)
    for index, row in zip((index for index, draw in enumerate(draws) if draw.rules.sampling_mask), bits, strict=True):
        if (token := masked[index]) is not None:
            ids = np.flatnonzero(np.unpackbits(row.view(np.uint8), bitorder="little"))
            masked[index] = token._replace(sampling_mask=ids.tolist())
    return masked


def _put_given(gpu: Gpu, chosen: Tensor, draws: Sequence[Draw]) -> None:
    if any(draw.given >= 0 for draw in draws):
        given = gpu.upload(np.array([draw.given for draw in draws], np.int32))
        chosen.copy_(torch.where((given >= 0) & (chosen >= 0), given, chosen))


def _ranks(gpu: Gpu, logits: Tensor, draws: Sequence[Draw], spare: Tensor) -> Tensor:
    """`spare` has a row for each draw, and is overwritten."""
    wanted = [(draw.row - draws[0].row, draw.given if draw.wants_rank else -1) for draw in draws]
    rows, given = gpu.upload(np.array(wanted, np.int32).T.flatten()).long().view(2, -1)
    torch.index_select(logits, 0, rows, out=spare)
    return torch.where(given >= 0, token_ranks(spare, given.clamp(min=0)), 0)


def read_tokens(results: Ints) -> list[Token | None]:
    if results.shape[1] == 2:  # the usual step, for which `Token(...)` would take twice as long
        new, pairs = tuple.__new__, zip(results[:, 0].tolist(), results.view(np.float32)[:, 1].tolist(), strict=True)
        return [new(Token, (token, logprob, (), (), None, (), ())) if token >= 0 else None for token, logprob in pairs]
    width = results.shape[1] // 2 * 2
    ranks = results[:, width].tolist() if width < results.shape[1] else [0] * len(results)
    columns = results[:, :width:2].tolist(), results.view(np.float32)[:, 1::2].tolist(), ranks
    tokens: list[Token | None] = []
    for ids, logprobs, rank in zip(*columns, strict=True):
        found = ids.index(-1) if -1 in ids else len(ids)
        top = list(zip(ids[1:found], logprobs[1:], strict=False)) if found > 1 else ()
        tokens.append(Token(ids[0], logprobs[0], top, (), rank or None) if found else None)
    return tokens
